package connect

import (
	"bufio"
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/lib/pq"
)

const (
	poolSize       = 20
	readBuffer     = 64 << 10
	connectTimeout = 5 * time.Second
	// cancelGrace is the time that a live server gets to honour a cancellation.
	cancelGrace = time.Second
)

func openPostgres(databaseURL string) (*sql.DB, error) {
	// lib/pq's own error for a malformed URL would repeat the password. A "/" in
	// a password can also make the rest of it the database's name, which is shown.
	if parsed, err := url.Parse(databaseURL); err != nil || parsed.Opaque != "" || strings.Contains(parsed.EscapedPath(), "@") {
		return nil, errors.New("it is malformed; percent-encode any special characters in the password")
	}
	config, err := pq.NewConfig(databaseURL)
	if err != nil {
		return nil, err
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = connectTimeout
	}
	db := sql.OpenDB(connector{config})
	db.SetMaxOpenConns(poolSize)
	db.SetMaxIdleConns(poolSize)
	db.SetConnMaxIdleTime(5 * time.Minute)
	return db, nil
}

// connector makes a transaction end with its context. lib/pq only asks the
// server to cancel, and then waits for ever if the network has gone silent.
type connector struct{ config pq.Config }

func (connector) Driver() driver.Driver { return &pq.Driver{} }

func (c connector) Connect(ctx context.Context) (driver.Conn, error) {
	inner, err := pq.NewConnectorConfig(c.config)
	if err != nil {
		return nil, err
	}
	dialer := &recordingDialer{ctx: ctx}
	inner.Dialer(dialer)
	opened, err := inner.Connect(ctx)
	var session *conn
	if err == nil {
		if session = (&conn{pqConn: opened.(pqConn), socket: dialer.socket}); session.isDirect() {
			session.prepared = map[string]driver.Stmt{}
		}
	}
	if intact := dialer.finish(); err == nil && intact {
		return session, nil
	}
	if err == nil {
		_ = opened.Close()
	}
	if errors.Is(err, pq.ErrSSLNotSupported) {
		err = fmt.Errorf("%w; to go without encryption, put sslmode=disable in the URL", err)
	}
	return nil, cmp.Or(ctx.Err(), err)
}

// recordingDialer remembers the session's socket, and closes it if ctx ends during
// the handshake, which lib/pq would sit out. Later dials are to cancel a statement.
type recordingDialer struct {
	mu     sync.Mutex
	ctx    context.Context
	socket net.Conn
	stop   func() bool
}

func (d *recordingDialer) finish() (intact bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ctx = context.Background()
	return d.stop != nil && d.stop()
}

func (d *recordingDialer) Dial(network, address string) (net.Conn, error) {
	return d.DialTimeout(network, address, connectTimeout)
}

func (d *recordingDialer) DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	socket, err := (&net.Dialer{Timeout: timeout}).DialContext(d.ctx, network, address)
	if err != nil {
		return nil, err
	}
	if d.stop != nil {
		d.stop() // that of an attempt which lib/pq has given up
	}
	d.socket, d.stop = socket, context.AfterFunc(d.ctx, func() { _ = socket.Close() })
	// This bounds a cancel request. lib/pq clears it once a session has started.
	return bufferedSocket{socket, bufio.NewReaderSize(socket, readBuffer)}, socket.SetDeadline(time.Now().Add(timeout))
}

// A bufferedSocket spares a system call for every 4 KB, which is all that lib/pq reads at once.
type bufferedSocket struct {
	net.Conn
	reader *bufio.Reader
}

func (s bufferedSocket) Read(p []byte) (int, error) { return s.reader.Read(p) }

type pqConn interface {
	driver.Conn
	driver.ConnBeginTx
	driver.ConnPrepareContext
	driver.ExecerContext
	driver.QueryerContext
	driver.NamedValueChecker
	driver.Pinger
	driver.SessionResetter
	driver.Validator
}

type conn struct {
	pqConn
	socket net.Conn
	doomed bool
	// prepared is nil where statements cannot be kept.
	prepared map[string]driver.Stmt
}

func (c *conn) IsValid() bool { return !c.doomed && c.pqConn.IsValid() }

func (c *conn) BeginTx(ctx context.Context, options driver.TxOptions) (driver.Tx, error) {
	t := &tx{conn: c, stop: context.AfterFunc(ctx, func() { _ = c.socket.SetDeadline(time.Now().Add(cancelGrace)) })}
	var err error
	if t.Tx, err = c.pqConn.BeginTx(ctx, options); err != nil {
		return nil, t.end(err)
	}
	return t, nil
}

type tx struct {
	driver.Tx
	conn *conn
	stop func() bool
}

func (t *tx) Commit() error   { return t.end(t.Tx.Commit()) }
func (t *tx) Rollback() error { return t.end(t.Tx.Rollback()) }

func (t *tx) end(err error) error {
	t.conn.doomed = !t.stop()
	return err
}
