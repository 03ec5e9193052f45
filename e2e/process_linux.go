package e2e

import "syscall"

// dieWithParent leaves no process behind a test that timed out.
func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
