package testbroker

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/postrider/postrider/internal/testdb"
)

func (s *Server) path(name string) string { return filepath.Join(s.dir, name) }

func (s *Server) startRedis() (stop func(), err error) {
	args := []string{"--bind", "127.0.0.1", "--port", strconv.Itoa(s.port), "--dir", s.dir, "--save", "",
		"--appendonly", "yes", "--appendfsync", "always"}
	if s.tlsPort != 0 {
		args = append(args, "--port", "0", "--tls-port", strconv.Itoa(s.tlsPort), "--tls-ca-cert-file", s.path(caFile),
			"--tls-cert-file", s.path(certFile), "--tls-key-file", s.path(keyFile),
			"--user", "default", "off", "--user", User, "on", ">"+Password, "~*", "+@all")
	}
	return s.run(s.port, nil, "redis-server", args...)
}

func (s *Server) startRabbitMQ() (stop func(), err error) {
	config := fmt.Sprintf("listeners.tcp.1 = %s\ndefault_user = %s\ndefault_pass = %s\nmax_message_size = %d\n",
		s.Addr(), User, Password, s.limit)
	if s.tlsPort != 0 {
		config += fmt.Sprintf("listeners.ssl.1 = %s\nssl_options.cacertfile = %s\nssl_options.certfile = %s\nssl_options.keyfile = %s\n"+
			"ssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n",
			loopback(s.tlsPort), s.path(caFile), s.path(certFile), s.path(keyFile))
	}
	epmdPort, epmdErr := testdb.FreePort()
	distPort, distErr := testdb.FreePort()
	if err := cmp.Or(epmdErr, distErr, os.WriteFile(s.path("rabbitmq.conf"), []byte(config), 0o644)); err != nil {
		return nil, err
	}
	env := []string{
		"PATH=" + os.Getenv("PATH"), "HOME=" + s.dir, "LANG=C.UTF-8",
		"ERL_EPMD_ADDRESS=127.0.0.1", "ERL_EPMD_PORT=" + strconv.Itoa(epmdPort),
		// Schedulers that spin while idle would starve the test beside them.
		"ERL_FLAGS=-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none",
		"RABBITMQ_NODENAME=rabbit@localhost", "RABBITMQ_DIST_PORT=" + strconv.Itoa(distPort),
		"RABBITMQ_CONFIG_FILE=" + s.path("rabbitmq.conf"), "RABBITMQ_CONF_ENV_FILE=" + s.path("env.conf"),
		"RABBITMQ_ADVANCED_CONFIG_FILE=" + s.path("advanced.config"), "RABBITMQ_ENABLED_PLUGINS_FILE=" + s.path("plugins"),
		"RABBITMQ_MNESIA_BASE=" + s.path("data"), "RABBITMQ_LOG_BASE=" + s.dir, "RABBITMQ_LOGS=-",
		"RUNNING_UNDER_SYSTEMD=true", // the script then becomes the server, which gets our signals
	}
	stopEPMD, err := s.run(epmdPort, env, "epmd")
	if err != nil {
		return nil, err
	}
	// What Debian puts on the PATH is a wrapper that insists on the system's user and folders.
	program := "/usr/lib/rabbitmq/bin/rabbitmq-server"
	if _, err := os.Stat(program); err != nil {
		program = "rabbitmq-server"
	}
	stopServer, err := s.run(cmp.Or(s.tlsPort, s.port), env, program) // the TLS listener opens last
	if err != nil {
		stopEPMD()
		return nil, err
	}
	return func() {
		stopServer()
		stopEPMD()
	}, nil
}

// run starts a program and waits until it listens on port.
func (s *Server) run(port int, env []string, program string, args ...string) (stop func(), err error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return nil, fmt.Errorf("%s is %w", program, ErrNotInstalled)
	}
	log, err := os.Create(s.path(filepath.Base(program) + ".out"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	process, exited := testdb.ServerCommand(s.dir, path, args...), make(chan struct{})
	process.Env, process.Stdout, process.Stderr = env, log, log
	if err := process.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = process.Wait()
		close(exited)
	}()
	stop = func() {
		_ = process.Process.Signal(syscall.SIGTERM)
		defer time.AfterFunc(time.Minute, func() { _ = process.Process.Kill() }).Stop()
		<-exited
	}
	for deadline := time.After(3 * time.Minute); ; {
		if conn, err := net.Dial("tcp", loopback(port)); err == nil {
			return stop, conn.Close()
		}
		select {
		case <-time.After(20 * time.Millisecond):
			continue
		case <-exited:
		case <-deadline:
		}
		stop()
		text, _ := os.ReadFile(log.Name())
		return nil, fmt.Errorf("%s did not start: %s", program, text)
	}
}

// removeAtExit deletes the server's files after this process has ended, however
// it ends: a shell waits for a pipe from it to close.
func (s *Server) removeAtExit() error {
	s.janitor = exec.Command("sh", "-c", `trap '' INT; read -r _; sleep 1; rm -rf "$0"`, s.dir)
	if _, err := s.janitor.StdinPipe(); err != nil {
		return err
	}
	return s.janitor.Start()
}
