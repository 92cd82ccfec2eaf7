"""What gives each tile its place in registers or in shared memory."""
