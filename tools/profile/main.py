"""The entry point of gemm-profile."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import closing

from gemmc.runtime.errors import Error
from gemmc.tools.launch import INTERRUPTED
from gemmc.tools.profile.cli.options import CUBLAS, Options
from gemmc.tools.profile.cli.parse import parse_options
from gemmc.tools.profile.cli.values import warn
from gemmc.tools.profile.plan.sweep import Sweep
from gemmc.tools.profile.report.output import Output
from gemmc.tools.profile.session import Session
from gemmc.tools.profile.worker import DeviceInfo, Worker, describe_device, use_device


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        run(sys.argv[1:])
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"gemm-profile: error: {str(error).replace(': error: ', ': ', 1)}", file=sys.stderr)
        return 1
    return 0


def run(words: list[str]) -> None:
    options = parse_options(words)
    sweep = Sweep(options)
    output = Output(options, sweep.count)
    if options.devices is not None:
        use_device(options.devices)
    with closing(Worker()) as worker:
        device = worker.run(describe_device)
        if options.devices and not device.is_gpu:
            raise Error(f"--devices={options.devices}: there is no such GPU")
        if options.device_info:
            output.say(_describe(device))
            return
        _warn_of_limits(options, device)
        session = Session(options, device, worker, output)
        try:
            session.run(sweep)
        finally:
            output.finish(device.name)
    session.tally.conclude()


def _describe(device: DeviceInfo) -> str:
    if not device.is_gpu:
        return f"There is no GPU. Kernels are checked on {device.name}, for {device.target}."
    return (
        f"{device.name}: target {device.target}, {device.sms} SMs at {device.hertz / 1e6:.0f} MHz, "
        f"{device.l2_bytes / 2**20:.0f} MiB of L2, {device.memory_bytes_per_second / 1e9:.0f} GB/s"
    )


def _warn_of_limits(options: Options, device: DeviceInfo) -> None:
    if options.runs and not device.is_gpu:
        peer = ", not even cuBLAS" * (CUBLAS in options.providers)
        warn(f"there is no GPU, so kernels run on {device.name} and nothing is timed{peer}")


if __name__ == "__main__":
    sys.exit(main())
