package testdb

import (
	"os"
	"os/exec"
	"syscall"
)

// nobody runs the servers that refuse to run as root.
const nobody = 65534

// ServerDir makes a temporary folder that a [ServerCommand] can write to.
func ServerDir(prefix string) (string, error) {
	dir, err := os.MkdirTemp("", prefix)
	if err == nil && os.Geteuid() == 0 {
		err = os.Chown(dir, nobody, nobody)
	}
	return dir, err
}

// ServerCommand runs in dir, never as root, and ends if this process dies.
func ServerCommand(dir, path string, args ...string) *exec.Cmd {
	command := exec.Command(path, args...)
	command.Dir = dir
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGQUIT}
	if os.Geteuid() == 0 {
		command.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	return command
}
