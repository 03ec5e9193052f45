//go:build !linux

package testdb

import (
	"os"
	"os/exec"
)

// ServerDir makes a temporary folder that a [ServerCommand] can write to.
func ServerDir(prefix string) (string, error) { return os.MkdirTemp("", prefix) }

// ServerCommand runs in dir.
func ServerCommand(dir, path string, args ...string) *exec.Cmd {
	command := exec.Command(path, args...)
	command.Dir = dir
	return command
}
