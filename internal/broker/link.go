package broker

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/postrider/postrider/outbox"
)

// goodbye is how long a client may take over its last words before it is cut off.
const goodbye = 2 * time.Second

// Dial opens a socket that is closed when life ends. That is the one way to
// interrupt every client library on a connection that has gone silent.
func Dial(life context.Context, address string, config *tls.Config) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: 10 * time.Second}
	dial := dialer.DialContext
	if config != nil {
		dial = (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext
	}
	conn, err := dial(life, "tcp", address)
	if err != nil {
		return nil, err
	}
	return &socket{conn, context.AfterFunc(life, func() { _ = conn.Close() })}, nil
}

type socket struct {
	net.Conn
	forget func() bool
}

func (s *socket) Close() error {
	s.forget()
	return s.Conn.Close()
}

// A Link is a sink's client. It is opened on first use, serves one caller at a
// time, and is replaced after any failure, so nothing doubtful is ever reused.
type Link[C interface{ Close() }] struct {
	open   func(life context.Context) (C, error)
	turn   chan struct{}
	closed context.Context
	close  context.CancelCauseFunc

	client C
	cut    context.CancelFunc // ends the client's life; nil with no client
}

// NewLink returns a link whose clients open their sockets with [Dial].
func NewLink[C interface{ Close() }](open func(life context.Context) (C, error)) *Link[C] {
	l := &Link[C]{open: open, turn: make(chan struct{}, 1)}
	l.closed, l.close = context.WithCancelCause(context.Background())
	return l
}

// Use calls use with the client, whose sockets are closed if ctx ends meanwhile.
func (l *Link[C]) Use(ctx context.Context, use func(context.Context, C) error) (err error) {
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.closed, cancel)()
	if ctx.Err() != nil || l.closed.Err() != nil {
		return errors.Join(context.Cause(l.closed), ctx.Err())
	}
	if l.cut == nil {
		life, cut := context.WithCancel(context.Background())
		keep := context.AfterFunc(ctx, cut)
		l.client, err = l.open(life)
		if keep(); err != nil {
			cut()
			return err
		}
		l.cut = cut
	}
	keep := context.AfterFunc(ctx, l.cut)
	err = use(ctx, l.client)
	if !keep() || err != nil {
		l.drop()
	}
	return err
}

func (l *Link[C]) drop() {
	if l.cut != nil {
		defer time.AfterFunc(goodbye, l.cut).Stop()
		l.client.Close()
		l.cut()
		l.cut = nil
	}
}

// Close interrupts any caller, and closes the client for good.
func (l *Link[C]) Close() error {
	l.close(errors.New("the sink is closed"))
	l.turn <- struct{}{}
	l.drop()
	<-l.turn
	return nil
}

// ErrUnconfirmed is each message's result until the broker has answered for it.
var ErrUnconfirmed = errors.New("the broker did not confirm the message")

// Publish runs send, which replaces each [ErrUnconfirmed] in results as it learns
// the outcome, and returns what [outbox.Sink] asks for. Only a failure that send
// marked as permanent is the message's fault; every other is an outage.
func (l *Link[C]) Publish(ctx context.Context, name string, size int, send func(ctx context.Context, client C, results []error) error) []error {
	results := outbox.FailAll(size, ErrUnconfirmed)
	cause := l.Use(ctx, func(ctx context.Context, client C) error { return send(ctx, client, results) })
	failed := false
	for i, err := range results {
		if err == nil {
			continue
		}
		if errors.Is(err, ErrUnconfirmed) && cause != nil {
			err = cause
		}
		if results[i], failed = fmt.Errorf("%s: %w", name, err), true; !outbox.IsPermanent(err) {
			results[i] = outbox.Unavailable(results[i], 0)
		}
	}
	if !failed {
		return nil
	}
	return results
}
