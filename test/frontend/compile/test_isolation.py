"""Jobs in child processes: who is forked, what a job sees, and how everything ends."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from support.tools import PRODUCT, error_of

from gemmc import Error
from gemmc.frontend.compile import isolation
from gemmc.frontend.compile.isolation import run_isolated


def running(code):
    return partial(exec, code, {})


def test_a_program_without_a_file_compiles_and_is_never_forked():
    script = f"""if True:
        import os, resource, signal, socket
        import gemmc
        os.register_at_fork(before=lambda: print("forked"))
        socket.setdefaulttimeout(0.001)
        # No file can be written, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        try:
            gemmc.compile({PRODUCT!r}, target="sm_80", config={{"tile": (16, 16, 16)}})
        except gemmc.Error as error:
            print(error)
    """
    command = [sys.executable, "-X", "dev", "-"]
    run = subprocess.run(command, input=script, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
    (line,) = run.stdout.splitlines()
    assert "No usable temporary directory" in line


def test_a_job_has_the_callers_present_folder_and_environment(tmp_path, monkeypatch):
    run_isolated(int, "starting")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATER", "yes")
    assert run_isolated(os.getcwd, "asking") == str(tmp_path)
    assert run_isolated(partial(os.getenv, "SET_LATER"), "asking") == "yes"


def test_threads_get_their_own_results_however_large():
    def echo(byte):
        return run_isolated(partial(bytes, bytes([byte]) * 2**20), "echoing")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, range(8))) == [bytes([byte]) * 2**20 for byte in range(8)]


def test_what_a_job_prints_reaches_the_caller(capsys):
    run_isolated(running("import os; os.write(2, b'a' * 200_000)"), "printing")
    assert capsys.readouterr().err == "a" * 200_000


def test_a_server_that_died_is_replaced():
    run_isolated(int, "starting")
    isolation._server._process.kill()
    isolation._server._process.wait()
    assert run_isolated(partial(abs, -1), "trying") == 1


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("bytearray(2**60)", r"out of memory \(MemoryError\)"),
        ("import os; os.write(2, b'what(): std::bad_alloc'); os.abort()", "out of memory"),
        ("import os; os.kill(os.getpid(), 9)", "Killed, .* out of memory"),
        ("import os; os.write(2, b'error: no'); os._exit(3)", r"exit status 3 \(no\)"),
        ("open('/dev/full', 'wb', 0).write(b'a')", "OSError: .* No space left on device"),
    ],
)
def test_a_failure_names_its_cause(code, cause, monkeypatch):
    monkeypatch.delenv("GEMMC_TRACEBACK", raising=False)
    with pytest.raises(Error, match=f"^trying failed: {cause}$"):
        run_isolated(running(code), "trying")


def test_a_tool_without_the_memory_to_load_says_so():
    script = "import resource, sys; from gemmc.tools.launch import gemm_opt; import numpy; "
    script += "resource.setrlimit(resource.RLIMIT_AS, (2**27, 2**27)); sys.exit(gemm_opt())"
    run = subprocess.run([sys.executable, "-c", script], input="", capture_output=True, text=True)
    assert "memory" in error_of(run)


def processes_in(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, number = path.read_text().rpartition(")")[2].split()[:4]
            found += [int(path.parent.name)] * (int(number) == session and state != "Z")
    return found


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_caller_and_every_process_below_it(ending, tmp_path):
    # One job waits for a program, as for ptxas; one hears no signal, as inside LLVM.
    waits = "import subprocess; subprocess.run('touch a; exec sleep 100', shell=True)"
    deaf = "import signal, time; signal.signal(15, signal.SIG_IGN); open('b', 'w'); time.sleep(100)"
    script = f"""if True:
        import functools, signal
        from gemmc.frontend.compile import isolation
        signal.signal(signal.SIGINT, signal.default_int_handler)
        isolation.worker_limit = lambda: 2
        jobs = [functools.partial(exec, code) for code in {[waits, deaf] * 9}]
        isolation.run_all(jobs, "waiting")
    """
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        start_new_session=True,
    ) as caller:
        try:
            wait_until(lambda: {"a", "b"} <= set(os.listdir(tmp_path)), 60)
            assert len(processes_in(caller.pid)) > 4
            caller.send_signal(ending)
            wait_until(lambda: not processes_in(caller.pid), 10)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(caller.pid, signal.SIGKILL)
    assert caller.returncode == -ending
