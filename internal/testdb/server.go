package testdb

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/lib/pq"
)

// BinVariable names a folder of PostgreSQL programs to use instead of those found.
const BinVariable = "POSTRIDER_TEST_POSTGRES_BIN"

// ErrNotInstalled reports that this machine has no PostgreSQL server.
var ErrNotInstalled = errors.New("PostgreSQL's initdb was not found; install it, or set " + BinVariable)

// A Server is a throwaway PostgreSQL cluster on a loopback port. Its superuser
// "postgres" needs no password.
type Server struct {
	// Dir is a folder that the server's user owns, and Data is the cluster in it.
	Dir, Data string
	Port      int

	settings []string
	process  *exec.Cmd
	exited   chan struct{}
}

// Program returns the path of a PostgreSQL program such as pg_dump.
func Program(name string) (string, error) {
	if dir := os.Getenv(BinVariable); dir != "" {
		return filepath.Join(dir, name), nil
	}
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb") // Debian keeps them off the PATH
	if onPath, err := exec.LookPath("initdb"); err == nil {
		if target, err := filepath.EvalSymlinks(onPath); err == nil { // its siblings are beside the target
			found = append(found, target)
		}
	}
	if len(found) == 0 {
		return "", ErrNotInstalled
	}
	return filepath.Join(filepath.Dir(found[len(found)-1]), name), nil
}

// FreePort returns a loopback port that was free a moment ago.
func FreePort() (int, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// NewServer reserves a folder and a port, with settings such as "fsync=off".
// Fill Data with [Server.Init] or a base backup, and then call [Server.Start].
func NewServer(settings ...string) (*Server, error) {
	dir, err := ServerDir("postrider-pg-")
	if err != nil {
		return nil, err
	}
	port, err := FreePort()
	return &Server{Dir: dir, Data: filepath.Join(dir, "data"), Port: port, settings: settings}, err
}

// StartServer makes and starts an empty cluster.
func StartServer(settings ...string) (*Server, error) {
	s, err := NewServer(settings...)
	if err != nil {
		return nil, err
	}
	if err = s.Init(); err == nil {
		err = s.Start()
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Init makes an empty cluster.
func (s *Server) Init() error {
	_, err := s.Run("initdb", "-D", s.Data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
	return err
}

// Run runs a PostgreSQL program as the server's user, and returns its output.
func (s *Server) Run(program string, args ...string) (string, error) {
	path, err := Program(program)
	if err != nil {
		return "", err
	}
	output, err := ServerCommand(s.Dir, path, args...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", program, err, output)
	}
	return string(output), err
}

// URL returns the superuser's URL for a database.
func (s *Server) URL(database string) string {
	return fmt.Sprintf("postgres://postgres@127.0.0.1:%d/%s?sslmode=disable", s.Port, database)
}

// Start starts the server, also after Stop or Crash, and waits until it answers.
func (s *Server) Start() error {
	path, err := Program("postgres")
	if err != nil {
		return err
	}
	args := []string{"-D", s.Data, "-p", strconv.Itoa(s.Port)}
	for _, setting := range slices.Concat([]string{"listen_addresses=127.0.0.1", "unix_socket_directories=", "max_connections=300"}, s.settings) {
		args = append(args, "-c", setting)
	}
	log, err := os.Create(filepath.Join(s.Dir, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	process, exited := ServerCommand(s.Dir, path, args...), make(chan struct{})
	process.Stdout, process.Stderr = log, log
	if err := process.Start(); err != nil {
		return err
	}
	s.process, s.exited = process, exited
	go func() {
		_ = process.Wait()
		close(exited)
	}()
	for deadline := time.After(2 * time.Minute); ; {
		if conn, err := pq.Open(s.URL("postgres")); err == nil {
			return conn.Close()
		}
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-exited:
		case <-deadline:
		}
		text, _ := os.ReadFile(log.Name())
		return fmt.Errorf("PostgreSQL did not start: %s", strings.TrimSpace(string(text)))
	}
}

// Stop shuts the server down cleanly.
func (s *Server) Stop() { s.stop("fast") }

// Crash stops the server without a checkpoint, so that Start has to recover.
func (s *Server) Crash() { s.stop("immediate") }

func (s *Server) stop(mode string) {
	if s.process == nil {
		return
	}
	if _, err := s.Run("pg_ctl", "stop", "-D", s.Data, "-m", mode, "--no-wait"); err != nil {
		_ = s.process.Process.Kill()
	}
	<-s.exited
	s.process = nil
}

// Close stops the server and deletes its files.
func (s *Server) Close() {
	s.Crash()
	_ = os.RemoveAll(s.Dir)
}
