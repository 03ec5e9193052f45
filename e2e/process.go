package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
)

// A Process is one of the project's programs. It is killed when the test ends,
// and its output is shown if the test has failed. Its methods are for the
// test's own goroutine.
type Process struct {
	t         testing.TB
	args, env []string
	log       string
	command   *exec.Cmd
	exited    chan struct{}
}

// Start starts a command line such as "postrider", "relay". Of the POSTRIDER_
// variables, it sees only those in env.
func Start(t testing.TB, env []string, args ...string) *Process {
	t.Helper()
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "POSTRIDER_") })
	p := &Process{t: t, args: args, env: append(inherited, env...), log: filepath.Join(t.TempDir(), "log")}
	p.Start()
	t.Cleanup(func() {
		p.Kill()
		if t.Failed() {
			output := p.Output()
			t.Logf("the output of %s ends:\n%s", p, output[max(len(output)-4096, 0):])
		}
	})
	return p
}

// Run runs a command line to its end, requires that it succeeds, and returns its output.
func Run(t testing.TB, env []string, args ...string) string {
	t.Helper()
	p := Start(t, env, args...)
	require.Zero(t, p.Wait(), "the exit status of %s", p)
	return p.Output()
}

func (p *Process) String() string { return strings.Join(p.args[:min(len(p.args), 2)], " ") }

// Start starts the process again after it has ended.
func (p *Process) Start() {
	p.t.Helper()
	require.False(p.t, p.Running(), "%s is running", p)
	log, err := os.OpenFile(p.log, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	require.NoError(p.t, err)
	defer log.Close()
	command, exited := exec.Command(Binary(p.t, p.args[0]), p.args[1:]...), make(chan struct{})
	command.Env, command.Stdout, command.Stderr, command.SysProcAttr = p.env, log, log, dieWithParent()
	require.NoError(p.t, command.Start())
	p.command, p.exited = command, exited
	go func() {
		_ = command.Wait() // Wait reports the status
		close(exited)
	}()
}

// Running reports whether the process has started and not ended.
func (p *Process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.command != nil
	}
}

// Signal sends a signal, such as SIGSTOP.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	require.NoError(p.t, p.command.Process.Signal(signal))
}

// Wait returns the exit status once the process has ended.
func (p *Process) Wait() int {
	p.t.Helper()
	testdb.WaitFor(p.t, "the end of "+p.String(), func() bool { return !p.Running() })
	return p.command.ProcessState.ExitCode()
}

// Stop sends SIGTERM, and requires a clean exit.
func (p *Process) Stop() {
	p.t.Helper()
	p.Signal(syscall.SIGTERM)
	require.Zero(p.t, p.Wait(), "the exit status of %s", p)
}

// Kill ends the process with no warning.
func (p *Process) Kill() {
	_ = p.command.Process.Kill() // fails if it has ended already
	<-p.exited
}

// Output returns what the process has written in all its runs.
func (p *Process) Output() string {
	output, _ := os.ReadFile(p.log)
	return string(output)
}

// WaitUntil waits for done, and fails at once if the process ends first.
func (p *Process) WaitUntil(what string, done func() bool) {
	p.t.Helper()
	testdb.WaitFor(p.t, what, func() bool {
		require.True(p.t, p.Running(), "%s ended while waiting for %s", p, what)
		return done()
	})
}

// WaitReady waits until /readyz succeeds at the address.
func (p *Process) WaitReady(address string) {
	p.t.Helper()
	p.WaitUntil(p.String()+" to be ready", func() bool {
		response, err := web.Get("http://" + address + "/readyz")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
}

// FreeAddress returns a loopback address for a process to listen on.
func FreeAddress(t testing.TB) string {
	t.Helper()
	port, err := testdb.FreePort()
	require.NoError(t, err)
	return fmt.Sprint("127.0.0.1:", port)
}
