package main

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

// asProgram makes the test binary act as postrider itself.
const asProgram = "POSTRIDER_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
	}
	testdb.Main(m)
}

// An output may be read while it is being written.
type output struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer.String()
}

type result struct {
	status         int
	stdout, stderr string
}

// run runs a command in this process.
func run(t *testing.T, args ...string) result {
	t.Helper()
	var stdout, stderr output
	status := cli.Run(t.Context(), newRoot(), args, &stdout, &stderr)
	return result{status, stdout.String(), stderr.String()}
}

// succeed returns the standard output of a command that must exit with 0.
func succeed(t *testing.T, args ...string) string {
	t.Helper()
	r := run(t, args...)
	require.Zero(t, r.status, "%v: %s%s", args, r.stdout, r.stderr)
	return r.stdout
}

func decoded[T any](t *testing.T, args ...string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(succeed(t, append(args, "--json")...)), &value))
	return value
}

func writeFile(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func order(id string) outbox.Stream { return outbox.Stream{Tenant: "acme", Type: "order", ID: id} }

func event(id string) outbox.Raw {
	return outbox.Raw{ID: id, Type: "order.changed", Payload: []byte("{}")}
}

// A process is postrider running as a program of its own.
type process struct {
	t              *testing.T
	command        *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

func start(t *testing.T, args ...string) *process { return startWriting(t, nil, args...) }

// startWriting is start with another standard output.
func startWriting(t *testing.T, stdout io.Writer, args ...string) *process {
	t.Helper()
	p := &process{t: t, command: exec.Command(os.Args[0], args...), exited: make(chan struct{})}
	if stdout == nil {
		stdout = &p.stdout
	}
	p.command.Env = append(os.Environ(), asProgram+"=1", "GORACE=atexit_sleep_ms=0")
	p.command.Stdout, p.command.Stderr = stdout, &p.stderr
	require.NoError(t, p.command.Start())
	go func() {
		_ = p.command.Wait() // wait reports the status
		close(p.exited)
	}()
	t.Cleanup(func() {
		_ = p.command.Process.Kill()
		if <-p.exited; t.Failed() {
			t.Logf("%v:\n%s", args, p.stderr.String())
		}
	})
	return p
}

func (p *process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

func (p *process) wait() int {
	p.t.Helper()
	testdb.WaitFor(p.t, "the process to end", func() bool { return !p.running() })
	return p.command.ProcessState.ExitCode()
}

func (p *process) until(what string, done func() bool) {
	p.t.Helper()
	testdb.WaitFor(p.t, what, func() bool {
		require.True(p.t, p.running(), "the process ended while waiting for %s", what)
		return done()
	})
}

func (p *process) untilLogged(text string) {
	p.t.Helper()
	p.until("the log to say "+text, func() bool { return strings.Contains(p.stderr.String(), text) })
}

// url returns the address of a path on the process's --listen.
func (p *process) url(path string) string {
	p.t.Helper()
	p.untilLogged("address=")
	return "http://" + regexp.MustCompile(`address=(\S+)`).FindStringSubmatch(p.stderr.String())[1] + path
}

func (p *process) get(path string) (status int, body string) {
	p.t.Helper()
	response, err := http.Get(p.url(path))
	require.NoError(p.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(p.t, err)
	return response.StatusCode, string(text)
}

func (p *process) untilReadyIs(want int) (body string) {
	p.t.Helper()
	p.until("/readyz to be "+http.StatusText(want), func() (done bool) {
		var status int
		status, body = p.get("/readyz")
		return status == want
	})
	return body
}

// sent returns the messages that a relay has written in full to standard output.
func (p *process) sent() (messages []outbox.Message) {
	for line := range strings.Lines(p.stdout.String()) {
		if strings.HasSuffix(line, "\n") {
			var m outbox.Message
			require.NoError(p.t, json.Unmarshal([]byte(line), &m))
			messages = append(messages, m)
		}
	}
	return messages
}

func (p *process) untilSent(id string) {
	p.t.Helper()
	p.until(id+" to be sent", func() bool { return strings.Contains(p.stdout.String(), `"id":"`+id+`"`) })
}
