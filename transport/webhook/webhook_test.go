package webhook_test

import (
	"context"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	cloudevents "github.com/cloudevents/sdk-go/v2/protocol/http"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/webhook"
)

// This secret's base64 has "+", "/" and "=", which a URL must leave alone.
var (
	secret    = "whsec_" + base64.StdEncoding.EncodeToString([]byte("\xfb\xff\xfe a key for the tests of sinks"[:31]))
	oldSecret = "whsec_" + base64.StdEncoding.EncodeToString([]byte("the key before the rotation"))
)

func event(stream string, version int64) outbox.Message {
	return outbox.Message{ID: fmt.Sprint(stream, version), Stream: outbox.Stream{Tenant: "acme", Type: "ticket", ID: stream}, Version: version,
		Type: "ticket.opened.v1", Topic: "ticket", OccurredAt: time.Date(2026, 3, 4, 5, 6, 7, 0, time.UTC),
		ContentType: outbox.ContentTypeJSON, Payload: []byte(`{ "n": 1 }`)}
}

func open(t *testing.T, url string, config webhook.SinkConfig) *webhook.Sink {
	t.Helper()
	sink, err := webhook.NewSink(url, config)
	require.NoError(t, err)
	t.Cleanup(func() { _ = sink.Close() })
	return sink
}

// sinkTo returns a sink whose URL has credentials in every place that can hold one.
func sinkTo(t *testing.T, handler http.HandlerFunc, config webhook.SinkConfig) *webhook.Sink {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return open(t, strings.Replace(server.URL, "://", "://user:hidden@", 1)+"/hidden?token=hidden#secret="+secret, config)
}

func requireNoSecret(t *testing.T, err error) {
	t.Helper()
	require.Error(t, err)
	require.NotContains(t, err.Error(), "hidden")
	require.NotContains(t, err.Error(), secret[10:20])
}

func verify(secret string, r *http.Request) ([]byte, error) {
	verifier, err := standardwebhooks.NewWebhook(secret)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return nil, err
	}
	r.Body = io.NopCloser(strings.NewReader(string(body)))
	return body, verifier.Verify(body, r.Header)
}

func TestOtherPeoplesLibrariesVerifyAndParseTheRequest(t *testing.T) {
	m := event("7", 3)
	sink := sinkTo(t, func(_ http.ResponseWriter, r *http.Request) {
		for key, valid := range map[string]bool{secret: true, oldSecret: true, "whsec_b3RoZXI=": false} {
			_, err := verify(key, r)
			assert.Equal(t, valid, err == nil, err)
		}
		assert.Equal(t, "/hidden?token=hidden", r.RequestURI)
		assert.Equal(t, m.ID, r.Header.Get("Webhook-Id"))
		e, err := cloudevents.NewEventFromHTTPRequest(r)
		if assert.NoError(t, err) && assert.NoError(t, e.Validate()) {
			assert.Equal(t, []any{m.ID, m.Type, "7", m.OccurredAt, m.ContentType, m.Payload, "acme", "3"},
				[]any{e.ID(), e.Type(), e.Subject(), e.Time(), e.DataContentType(), e.Data(), e.Extensions()["tenant"], e.Extensions()["streamversion"]})
		}
	}, webhook.SinkConfig{Secrets: []string{oldSecret}})
	require.Nil(t, sink.Publish(t.Context(), []outbox.Message{m}))
}

func TestAMessagesHeadersCannotAlterTheRequest(t *testing.T) {
	m := event("7", 1)
	m.Headers = map[string]string{"Traceparent": "00-ab", "X-Lines": "a\r\nInjected: forged"}
	for _, name := range []string{"Host", "content-length", "Content-Encoding", "Content-Type", "TRANSFER-ENCODING", "Connection", "Upgrade", "Expect",
		"Trailer", "Webhook-Id", "webhook-signature", "webhook_timestamp", "Authorization", "Cookie", "X-Forwarded-For", "X-HTTP-Method-Override", "ce-id", "x-api-key"} {
		m.Headers[name] = "forged"
	}
	sink := sinkTo(t, func(_ http.ResponseWriter, r *http.Request) {
		body, err := verify(secret, r)
		assert.NoError(t, err)
		assert.Equal(t, m, decode(r, body), "and none is lost")
		r.Header.Del("Ce-Headers")
		assert.NotContains(t, fmt.Sprint(r.Host, r.Header, r.TransferEncoding), "forged")
		_, password, _ := r.BasicAuth()
		assert.Equal(t, []string{"00-ab", "ours", "hidden"}, []string{r.Header.Get("Traceparent"), r.Header.Get("X-Api-Key"), password})
	}, webhook.SinkConfig{Header: http.Header{"x-api-key": {"ours"}}})
	require.Nil(t, sink.Publish(t.Context(), []outbox.Message{m}))
}

func TestStatusDecidesTheOutcome(t *testing.T) {
	sink := sinkTo(t, func(w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "/hidden", r.URL.Path, "a redirect was followed")
		status, _ := strconv.Atoi(r.Header.Get("Ce-Subject"))
		w.Header().Set("Location", "/hidden/elsewhere")
		http.Error(w, "expected "+secret, status)
	}, webhook.SinkConfig{})
	for want, statuses := range map[string][]int{
		"accepted":  {200, 201, 202, 204},
		"outage":    {301, 302, 307, 308, 401, 403, 404, 405, 408, 410, 429, 502, 503, 504, 522},
		"permanent": {400, 406, 413, 415, 422, 431},
		"failed":    {409, 500},
	} {
		for _, status := range statuses {
			got := "accepted"
			if results := sink.Publish(t.Context(), []outbox.Message{event(strconv.Itoa(status), 1)}); results != nil {
				requireNoSecret(t, results[0])
				assert.ErrorContains(t, results[0], "answered "+strconv.Itoa(status))
				if got = "failed"; outbox.IsPermanent(results[0]) {
					got = "permanent"
				} else if retry.IsOutage(results[0]) {
					got = "outage"
				}
			}
			assert.Equal(t, want, got, status)
		}
	}
}

func TestRetryAfterIsHonouredAndEndsTheBatch(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"120": 2 * time.Minute, "Wed, 04 Mar 2026 05:00:30 GMT": 30 * time.Second, "Wed, 04 Mar 2026 04:00:00 GMT": 0,
		"": 0, "-5": 0, "soon": 0, "99999999999999999999": time.Hour,
	} {
		var requests atomic.Int32
		sink := sinkTo(t, func(w http.ResponseWriter, _ *http.Request) {
			requests.Add(1)
			w.Header().Set("Date", "Wed, 04 Mar 2026 05:00:00 GMT")
			w.Header().Set("Retry-After", text)
			w.WriteHeader(http.StatusTooManyRequests)
		}, webhook.SinkConfig{Concurrency: 1})
		results := sink.Publish(t.Context(), []outbox.Message{event("a", 1), event("a", 2), event("b", 1)})
		require.Len(t, results, 3)
		for _, err := range results {
			var outage *outbox.UnavailableError
			require.ErrorAs(t, err, &outage)
			assert.Equal(t, want, outage.RetryAfter, text)
		}
		assert.EqualValues(t, 1, requests.Load())
	}
}

func TestStreamsGoInParallelAndEachInOrder(t *testing.T) {
	const concurrency = 4
	var mu sync.Mutex
	var inFlight, most int
	versions, allBusy := map[string]string{}, make(chan struct{})
	release := sync.OnceFunc(func() { close(allBusy) })
	sink := sinkTo(t, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		inFlight++
		if most = max(most, inFlight); most == concurrency {
			release()
		}
		mu.Unlock()
		<-allBusy
		mu.Lock()
		defer mu.Unlock()
		inFlight--
		versions[r.Header.Get("Ce-Subject")] += r.Header.Get("Ce-Streamversion")
		if r.Header.Get("Ce-Id") == "b2" {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}, webhook.SinkConfig{Concurrency: concurrency})

	var batch []outbox.Message
	want := map[string]string{}
	for version := range int64(3) {
		for stream := range strings.SplitSeq("abcdefghijklmnop", "") {
			batch, want[stream] = append(batch, event(stream, version+1)), "123"
		}
	}
	want["b"] = "12"
	results := sink.Publish(t.Context(), batch)
	require.Len(t, results, len(batch))
	for i, err := range results {
		assert.Equal(t, batch[i].ID == "b2" || batch[i].ID == "b3", err != nil, batch[i].ID)
	}
	assert.Equal(t, want, versions)
	assert.Equal(t, concurrency, most)
}

func TestNoAnswerIsAnOutage(t *testing.T) {
	hung := sinkTo(t, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.ReadAll(r.Body)
		<-r.Context().Done()
	}, webhook.SinkConfig{Timeout: 20 * time.Millisecond})
	server := httptest.NewServer(nil)
	server.Close()
	for _, sink := range []*webhook.Sink{hung, open(t, server.URL+"/hidden#secret="+secret, webhook.SinkConfig{})} {
		err := sink.Publish(t.Context(), []outbox.Message{event("a", 1)})[0]
		assert.True(t, retry.IsOutage(err), err)
		requireNoSecret(t, err)
		requireNoSecret(t, sink.Ping(t.Context()))
	}
}

func TestTLSIsVerified(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "Bearer a+b", r.Header.Get("Authorization"))
	}))
	defer server.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	require.NoError(t, os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600))
	batch, url := []outbox.Message{event("a", 1)}, server.URL+"#secret="+secret

	assert.ErrorContains(t, open(t, url, webhook.SinkConfig{}).Publish(t.Context(), batch)[0], "certificate")
	trusting := open(t, url+"&bearer_token=a+b&tls_ca="+ca, webhook.SinkConfig{})
	assert.Nil(t, trusting.Publish(t.Context(), batch))
	assert.NoError(t, trusting.Ping(t.Context()))
}

func TestBadSettingsAreNamedAndNotRepeated(t *testing.T) {
	const base = "https://127.0.0.1/hidden"
	for url, want := range map[string]string{
		"ftp://127.0.0.1/hidden":          "http://",
		"https:///hidden":                 "host",
		"https://u:hidden%zz@127.0.0.1":   "malformed",
		base + "?secret=" + secret:        `after "#"`,
		base + "#secret=":                 "secret",
		base + "#secret=hidden!":          "base64",
		base + "#secret=whsec_aGlkZGVu":   "24 bytes",
		base + "#" + secret:               "must be settings",
		base + "#secrt=hidden":            `"secrt"`,
		base + "#bearer_token=hidden%0Ab": `"Authorization"`,
		"http://127.0.0.1#tls=true":       "https://",
		base + "#concurrency=many":        "concurrency",
		base + "#concurrency=-1":          "oncurrency",
		base + "#timeout=5":               "timeout",
	} {
		_, err := webhook.NewSink(url, webhook.SinkConfig{})
		assert.ErrorContains(t, err, want, url)
		requireNoSecret(t, err)
	}
	for _, name := range []string{"Host", "Webhook-Signature", "Content-Length", "Transfer-Encoding", "Ce-Id"} {
		_, err := webhook.NewSink(base, webhook.SinkConfig{Header: http.Header{strings.ToLower(name): {"hidden"}}})
		assert.ErrorContains(t, err, name)
		requireNoSecret(t, err)
	}
}

func FuzzRetryAfter(f *testing.F) {
	f.Add("120", "")
	f.Add("Wed, 04 Mar 2026 05:00:30 GMT", "Wed, 04 Mar 0001 05:00:00 GMT")
	f.Fuzz(func(t *testing.T, text, date string) {
		wait := webhook.RetryAfter(http.Header{"Retry-After": {text}, "Date": {date}})
		require.True(t, wait >= 0 && wait <= time.Hour, wait)
	})
}

func Example() {
	const secret = "whsec_YSBrZXkgb2YgYXQgbGVhc3QgMjQgYnl0ZXM="
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		verifier, _ := standardwebhooks.NewWebhook(secret)
		if err := verifier.Verify(body, r.Header); err != nil {
			http.Error(w, "bad signature", http.StatusUnauthorized)
			return
		}
		fmt.Println(r.Header.Get("Ce-Type"), string(body))
	}))
	defer receiver.Close()

	sink, err := webhook.NewSink(receiver.URL, webhook.SinkConfig{Secrets: []string{secret}})
	if err != nil {
		panic(err)
	}
	defer sink.Close()
	sink.Publish(context.Background(), []outbox.Message{{ID: "e1", Type: "ticket.opened.v1", Payload: []byte(`{"id":"7"}`)}})
	// Output: ticket.opened.v1 {"id":"7"}
}
