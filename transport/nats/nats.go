// Package nats is a sink and a source for NATS JetStream.
//
//	nats://user:password@host:4222,host:4222?tls=true
//
// A topic is a subject. If no JetStream stream stores it, the sink or the source
// creates one, on disk. The sink waits for the stream's acknowledgement of each
// message. The source reads through a durable pull consumer that the members of
// its group share, and that starts at the oldest message. docs/transports.md
// lists the URL's parameters.
package nats

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"net"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/postrider/postrider/internal/broker"
)

// cluster is what a URL says. A sink and a source take the same one.
type cluster struct {
	hosts    []string
	options  []nats.Option
	create   bool
	replicas int // 0 is three on a cluster, and otherwise one
	maxAge   time.Duration
}

func parseURL(url string) (*cluster, error) {
	u, err := broker.ParseURL(url, map[string]string{"nats": "4222"})
	if err != nil {
		return nil, err
	}
	c := &cluster{hosts: u.Hosts, create: u.Bool("create", true), replicas: u.Int("replicas", 0, 1, 5), maxAge: u.Duration("max_age")}
	if config := u.TLS(false); config != nil {
		c.options = append(c.options, nats.Secure(config))
	}
	if password, ok := u.User.Password(); ok {
		c.options = append(c.options, nats.UserInfo(u.User.Username(), password))
	} else if u.User != nil {
		c.options = append(c.options, nats.Token(u.User.Username()))
	}
	if path := u.Text("creds"); path != "" {
		creds, err := broker.ReadText(path)
		if err != nil {
			u.Refuse("creds: %w", err)
		}
		c.options = append(c.options, nats.UserCredentialBytes(creds))
	}
	if u.Path != "" {
		u.Refuse("the URL takes no path")
	}
	return c, u.Err()
}

// A client is one connection. It never reconnects, because the library would
// hold back publishes meanwhile and send them later, out of turn.
type client struct {
	*nats.Conn
	js      jetstream.JetStream
	cluster *cluster
	// failed ends, with the cause, when the connection can no longer be relied on.
	failed context.Context
	stored map[string]bool // the subjects that a stream is known to store
}

type dialer func(network, address string) (net.Conn, error)

func (d dialer) Dial(network, address string) (net.Conn, error) { return d(network, address) }

func (c *cluster) connect(life context.Context) (*client, error) {
	failed, fail := context.WithCancelCause(life)
	var dialErr error // the library reports only "no servers available"
	conn, err := nats.Connect(strings.Join(c.hosts, ","), append([]nats.Option{
		nats.Name("postrider"), nats.NoReconnect(), nats.SkipHostLookup(), nats.Timeout(10 * time.Second), nats.PingInterval(5 * time.Second),
		nats.SetCustomDialer(dialer(func(_, address string) (conn net.Conn, _ error) {
			conn, dialErr = broker.Dial(life, address, nil) // TLS starts after the server's greeting
			return conn, dialErr
		})),
		nats.ClosedHandler(func(conn *nats.Conn) { fail(errors.Join(nats.ErrConnectionClosed, conn.LastError())) }),
		// A refused permission is reported here, and the request is never answered.
		// The delay lets the answers to other requests arrive.
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { time.AfterFunc(time.Second, func() { fail(err) }) }),
	}, c.options...)...)
	if errors.Is(err, nats.ErrNoServers) && dialErr != nil {
		err = dialErr
	}
	if err != nil {
		return nil, err
	}
	js, err := jetstream.New(conn, jetstream.WithPublishAsyncMaxPending(math.MaxInt32)) // a batch is the bound
	return &client{Conn: conn, js: js, cluster: c, failed: failed, stored: map[string]bool{}}, err
}

// watch returns a context that also ends when the connection fails.
func (c *client) watch(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	forget := context.AfterFunc(c.failed, func() { cancel(context.Cause(c.failed)) })
	return ctx, func() {
		forget()
		cancel(nil)
	}
}

// stream returns the stream that stores a subject, and creates it if allowed.
func (c *client) stream(ctx context.Context, subject string) (stream jetstream.Stream, err error) {
	name, err := c.js.StreamNameBySubject(ctx, subject)
	if err == nil {
		stream, err = c.js.Stream(ctx, name)
	} else if errors.Is(err, jetstream.ErrStreamNotFound) && c.cluster.create {
		config := jetstream.StreamConfig{
			Name: safeName(subject), Subjects: []string{subject}, Storage: jetstream.FileStorage,
			MaxAge: c.cluster.maxAge, Replicas: cmp.Or(c.cluster.replicas, 3),
		}
		stream, err = c.js.CreateStream(ctx, config)
		if c.cluster.replicas == 0 && hasCode(err, codeNotClustered) {
			config.Replicas = 1
			stream, err = c.js.CreateStream(ctx, config)
		}
	}
	if errors.Is(err, nats.ErrNoResponders) {
		err = errors.New("JetStream does not answer; was the server started with --jetstream?")
	}
	if err != nil {
		return nil, fmt.Errorf("the stream for subject %q: %w", subject, cmp.Or(context.Cause(ctx), err))
	}
	return stream, nil
}

// The server's error codes that the library has no names for.
const (
	codeMessageTooLarge jetstream.ErrorCode = 10054
	codeNotClustered    jetstream.ErrorCode = 10074
	codeHeadersTooLarge jetstream.ErrorCode = 10097
)

func hasCode(err error, codes ...jetstream.ErrorCode) bool {
	refusal, ok := errors.AsType[*jetstream.APIError](err)
	return ok && slices.Contains(codes, refusal.ErrorCode)
}

var (
	subjectPattern = regexp.MustCompile(`^[^.*>\pZ\pC]+(\.[^.*>\pZ\pC]+)*$`)
	unsafeInName   = regexp.MustCompile(`[^a-zA-Z0-9_-]`)
)

// checkSubject also keeps messages off the server's own subjects, where they would be commands.
func checkSubject(subject string) error {
	if !subjectPattern.MatchString(subject) || len(subject) > 255 || subject[0] == '$' || strings.HasPrefix(subject, nats.InboxPrefix) {
		return fmt.Errorf("topic %q: a NATS subject is up to 255 bytes of words with dots between, with no space, * or >, and does not start with $ or _INBOX", subject)
	}
	return nil
}

// safeName turns text into the name of a stream or consumer. A hash keeps
// apart the texts that had to be changed.
func safeName(text string) string {
	name := unsafeInName.ReplaceAllString(text, "_")
	if name == text && len(name) <= 200 {
		return name
	}
	hash := sha256.Sum256([]byte(text))
	return fmt.Sprintf("%.200s_%x", name, hash[:6])
}
