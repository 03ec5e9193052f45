package nats_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/server"
	natsgo "github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nkeys"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/internal/transporttest"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/nats"
)

var transport = transporttest.Transport{
	Server:      func(t *testing.T) transporttest.Server { return testbroker.Get(t, testbroker.NATS) },
	Sink:        func(url string) (outbox.Sink, error) { return nats.NewSink(url) },
	SizeSetting: "max_payload",
	Source: func(url, group string, topics []string) (outbox.Source, error) {
		return nats.NewSource(url, nats.SourceConfig{Group: group, Topics: topics})
	},
}

func TestConformance(t *testing.T) { transporttest.Run(t, transport) }

func TestTLSAndAuthentication(t *testing.T) {
	transporttest.RunSecure(t, transport, testbroker.SecureURL(t, testbroker.NATS))
}

func TestWaitsForAMissingStream(t *testing.T) {
	url := testbroker.URL(t, testbroker.NATS)
	transporttest.RunMissingDestination(t, transport, url+"?create=false", func(topic string) *transporttest.Inbox {
		f := transport.On(t, url)
		f.Topic = topic
		return f.Receive()
	})
}

// manage returns a fixture, and a client with which to look behind it.
func manage(t *testing.T, parameters string) (*transporttest.Fixture, jetstream.JetStream) {
	url := testbroker.URL(t, testbroker.NATS)
	conn, err := natsgo.Connect(url)
	require.NoError(t, err)
	t.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	require.NoError(t, err)
	return transport.On(t, url+parameters), js
}

func TestCreatesAStreamOnDiskForEachSubject(t *testing.T) {
	f, js := manage(t, "?max_age=1h")
	sink := f.Sink()
	for _, subject := range []string{"a.b", "a_b", "é/b"} {
		m := f.Message("s", 1)
		m.Topic = subject
		transporttest.Send(t, sink, m)
		transporttest.Send(t, sink, m)
		name, err := js.StreamNameBySubject(t.Context(), subject)
		require.NoError(t, err)
		stream, err := js.Stream(t.Context(), name)
		require.NoError(t, err)
		info := stream.CachedInfo()
		assert.Equal(t, []any{jetstream.FileStorage, time.Hour, uint64(1)}, []any{info.Config.Storage, info.Config.MaxAge, info.State.Msgs})

		// A stream that has been deleted is made again.
		require.NoError(t, js.DeleteStream(t.Context(), name))
		transporttest.RequireOutage(t, 1, sink.Publish(t.Context(), []outbox.Message{m}))
		transporttest.Send(t, sink, m)
	}
}

func TestUsesAnExistingStream(t *testing.T) {
	f, js := manage(t, "")
	stream, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "ALL", Subjects: []string{"shop.>"}, MaxMsgSize: 2000})
	require.NoError(t, err)
	batch := []outbox.Message{f.Message("s", 1), f.Message("s", 1), f.Message("large", 1), f.Message("other", 1)}
	batch[0].Topic, batch[1].Topic, batch[2].Topic, batch[3].Topic = "shop.a", "shop.b", "shop.a", "shop.b"
	batch[2].Payload = make([]byte, 2000)
	results := f.Sink().Publish(t.Context(), batch)
	require.Len(t, results, 4)
	assert.True(t, outbox.IsPermanent(results[2]), results[2])
	info, err := stream.Info(t.Context())
	require.NoError(t, err)
	assert.Equal(t, uint64(3), info.State.Msgs, "one id on two subjects is not a duplicate")

	source, err := transport.Source(js.Conn().ConnectedUrl(), "a.group", []string{"shop.a", "shop.b"})
	require.NoError(t, err)
	var topics []string
	inbox := &transporttest.Inbox{}
	stop := testdb.Background(t, func(ctx context.Context) error {
		return source.Deliver(ctx, outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
			for i := range batch {
				topics, batch[i].ID = append(topics, batch[i].Topic), batch[i].ID+batch[i].Topic
			}
			return inbox.Publish(ctx, batch)
		}))
	})
	inbox.Wait(t, 3)
	stop()
	assert.ElementsMatch(t, []string{"shop.a", "shop.b", "shop.b"}, topics)
}

func TestAStreamThatKeepsNothingIsAnOutage(t *testing.T) {
	for name, config := range map[string]jetstream.StreamConfig{
		"no interest": {Retention: jetstream.InterestPolicy},
		"full":        {MaxBytes: 1, Discard: jetstream.DiscardNew},
	} {
		t.Run(name, func(t *testing.T) {
			f, js := manage(t, "")
			config.Name, config.Subjects = "S", []string{f.Topic}
			_, err := js.CreateStream(t.Context(), config)
			require.NoError(t, err)
			transporttest.RequireOutage(t, 2, f.Sink().Publish(t.Context(), f.Messages("s", 2)))
		})
	}
}

func TestRefusesTopicsThatAreNotPlainSubjects(t *testing.T) {
	f, _ := manage(t, "")
	sink := f.Sink()
	for _, topic := range []string{"", "a b", "a..b", "a.*", ">", "a\r\n", "$JS.API.INFO", "_INBOX.x"} {
		batch := f.Messages("s", 2)
		batch[0].Topic = topic
		results := sink.Publish(t.Context(), batch)
		require.Len(t, results, 2)
		assert.True(t, outbox.IsPermanent(results[0]), "%q: %v", topic, results[0])
		assert.NoError(t, results[1])
	}
}

func TestKeepsABatchWhileTheSinkIsAway(t *testing.T) {
	f, js := manage(t, "")
	transporttest.Send(t, f.Sink(), f.Messages("s", 3)...)
	stream, err := js.Stream(t.Context(), f.Topic)
	require.NoError(t, err)
	away := outbox.SinkFunc(func(_ context.Context, batch []outbox.Message) []error {
		return outbox.FailAll(len(batch), outbox.Unavailable(errors.New("the database is away"), 0))
	})
	consumer := func() *jetstream.ConsumerInfo { return <-stream.ListConsumers(t.Context()).Info() }
	stop := f.Subscribe("main", away)
	testdb.WaitFor(t, "the consumer", func() bool { return consumer() != nil })
	stop()
	config := consumer().Config
	config.AckWait = 300 * time.Millisecond
	_, err = stream.UpdateConsumer(t.Context(), config)
	require.NoError(t, err)

	var signals atomic.Int64
	_, err = js.Conn().Subscribe("$JS.ACK.>", func(m *natsgo.Msg) {
		if string(m.Data) == "+WPI" {
			signals.Add(1)
		}
	})
	require.NoError(t, err)
	stop = f.Subscribe("main", away)
	testdb.WaitFor(t, "the batch to be kept for several ack waits", func() bool { return signals.Load() >= 30 })
	stop()
	f.Receive().Wait(t, 3)
}

// ownServer is for tests of other settings.
func ownServer(t *testing.T, options *server.Options) *server.Server {
	options.Host, options.Port, options.StoreDir, options.NoLog, options.NoSigs = "127.0.0.1", -1, t.TempDir(), true, true
	s, err := server.NewServer(options)
	require.NoError(t, err)
	s.Start()
	t.Cleanup(s.Shutdown)
	require.True(t, s.ReadyForConnections(time.Minute))
	return s
}

func TestLearnsOfALimitRaisedByAReload(t *testing.T) {
	options := &server.Options{JetStream: true, MaxPayload: 1 << 20}
	s := ownServer(t, options)
	f := transport.On(t, "nats://"+s.Addr().String())
	sink, batch := f.Sink(), f.Messages("s", 1)
	batch[0].Payload = make([]byte, outbox.DefaultMaxPayloadBytes)
	require.True(t, outbox.IsPermanent(errors.Join(sink.Publish(t.Context(), batch)...)))

	options = options.Clone()
	options.MaxPayload = 2 << 20
	require.NoError(t, s.ReloadOptions(options))
	transporttest.Send(t, sink, batch...)
	assert.Equal(t, batch, f.Receive().Wait(t, 1))
}

func TestToken(t *testing.T) {
	f := transport.On(t, "nats://t0ken@"+ownServer(t, &server.Options{JetStream: true, Authorization: "t0ken"}).Addr().String())
	transporttest.Send(t, f.Sink(), f.Message("s", 1))
}

func TestCredentialsFile(t *testing.T) {
	must := func(key nkeys.KeyPair, err error) (nkeys.KeyPair, string) {
		require.NoError(t, err)
		public, err := key.PublicKey()
		require.NoError(t, err)
		return key, public
	}
	operator, operatorID := must(nkeys.CreateOperator())
	account, accountID := must(nkeys.CreateAccount())
	_, systemID := must(nkeys.CreateAccount())
	user, userID := must(nkeys.CreateUser())
	resolver := &server.MemAccResolver{}
	for _, id := range []string{accountID, systemID} {
		claims := jwt.NewAccountClaims(id)
		if id == accountID {
			claims.Limits.JetStreamLimits = jwt.JetStreamLimits{DiskStorage: -1, Streams: -1, Consumer: -1}
		}
		token, err := claims.Encode(operator)
		require.NoError(t, errors.Join(err, resolver.Store(id, token)))
	}
	token, tokenErr := jwt.NewUserClaims(userID).Encode(account)
	seed, seedErr := user.Seed()
	creds, err := jwt.FormatUserConfig(token, seed)
	path := filepath.Join(t.TempDir(), "user.creds")
	creds = []byte("\ufeff" + strings.ReplaceAll(string(creds), "\n", "\r\n")) // as Windows saves it
	require.NoError(t, errors.Join(tokenErr, seedErr, err, os.WriteFile(path, creds, 0o600)))

	addr := ownServer(t, &server.Options{JetStream: true, TrustedKeys: []string{operatorID}, AccountResolver: resolver, SystemAccount: systemID}).Addr().String()
	f := transport.On(t, "nats://"+addr+"?creds="+path)
	sink := f.Sink()
	for _, streamID := range []string{"a", "b"} {
		assert.Nil(t, sink.Publish(t.Context(), f.Messages(streamID, 1)))
		sink = f.Sink()
	}
}

func TestAForbiddenSubjectHoldsUpNoOther(t *testing.T) {
	f := transport.On(t, "nats://relay:pw@"+ownServer(t, &server.Options{JetStream: true, Users: []*server.User{{
		Username: "relay", Password: "pw", Permissions: &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{"closed"}}},
	}}}).Addr().String())
	batch := f.Messages("s", 2)
	batch[0].Topic = "closed"
	results := f.Sink().Publish(t.Context(), batch)
	require.Len(t, results, 2)
	transporttest.RequireOutage(t, 1, results[:1])
	assert.ErrorContains(t, results[0], "Permissions Violation")
	assert.NoError(t, results[1])
}

func TestSaysThatJetStreamIsOff(t *testing.T) {
	f := transport.On(t, "nats://"+ownServer(t, &server.Options{}).Addr().String())
	results := f.Sink().Publish(t.Context(), f.Messages("s", 1))
	transporttest.RequireOutage(t, 1, results)
	assert.Regexp(t, "(?i)jetstream", results[0].Error())
}
