package archive_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/retry"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

const allToken, acmeToken = "token-for-everything", "token-for-acme-orders"

func handlerOf(t testing.TB, source outbox.Archive) http.Handler {
	t.Helper()
	handler, err := archive.NewHandler(source, archive.HandlerConfig{Logger: slog.New(slog.DiscardHandler), Grants: []archive.Grant{
		{Token: allToken, Tenants: []string{archive.All}, StreamTypes: []string{archive.All}},
		{Token: acmeToken, Tenants: []string{"acme"}, StreamTypes: []string{"order"}},
	}})
	require.NoError(t, err)
	return handler
}

func clientOf(t testing.TB, handler http.Handler, config archive.ClientConfig) *archive.Client {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client, err := archive.NewClient(server.URL+"/archive/", config)
	require.NoError(t, err)
	return client
}

func TestAClientSeesWhatTheStoreHas(t *testing.T) {
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		odd := outbox.Stream{Tenant: "", Type: "a/b", ID: "ü <&>\n"}
		testdb.Append(t, store, odd, outbox.Raw{Type: "binary", Payload: []byte{0, 0xff}, Key: "k"}, outbox.Raw{Type: "empty"}, baseline("b"))
		testdb.Append(t, store, order("acme", 1), notes(2100)...)
		testdb.Append(t, store, order("acme", 2), notes(3)...)
		exec(t, store, `DELETE FROM postrider.messages WHERE stream_id = '2' AND version = 1`)
		spans := []outbox.Span{whole(order("acme", 2)), whole(order("acme", 1))}
		for id := range 1200 { // more than one request takes
			spans = append(spans, whole(order("nobody", id)))
		}
		spans = append(spans, whole(odd))
		client := clientOf(t, handlerOf(t, store), archive.ClientConfig{Token: allToken})

		want, wantErr := fetch(t.Context(), store, spans...)
		require.Len(t, want, 2103)
		var got []outbox.Message
		err := client.Fetch(t.Context(), spans, func(batch []outbox.Message) error {
			require.LessOrEqual(t, len(batch), outbox.DefaultBatchSize)
			got = append(got, batch...)
			return nil
		})
		require.Equal(t, want, got)
		var pruned *outbox.PrunedError
		require.ErrorAs(t, err, &pruned)
		require.Equal(t, wantErr, pruned)

		wantHeads, err := store.Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
		require.NoError(t, err)
		heads, err := client.Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
		require.NoError(t, err)
		require.Equal(t, wantHeads, heads)
		heads, err = client.Heads(t.Context(), outbox.Selection{}, heads[2].Stream)
		require.NoError(t, err)
		require.Empty(t, heads)

		stop := errors.New("stop")
		require.Equal(t, stop, client.Fetch(t.Context(), spans, func([]outbox.Message) error { return stop }))
	})
}

func TestATokenReadsOnlyWhatItWasGranted(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	invoice := outbox.Stream{Tenant: "acme", Type: "invoice", ID: "1"}
	for _, stream := range []outbox.Stream{order("acme", 1), order("globex", 1), order("", 1), invoice} {
		testdb.Append(t, store, stream, note("x"))
	}
	client := clientOf(t, handlerOf(t, store), archive.ClientConfig{Token: acmeToken})
	for _, other := range []outbox.Stream{order("globex", 1), order("", 1), order("*", 1), invoice} {
		messages, err := fetch(t.Context(), client, whole(other))
		require.ErrorIs(t, err, archive.ErrForbidden)
		require.Empty(t, messages)

		messages, err = fetch(t.Context(), client, whole(other), whole(order("acme", 1)))
		require.ErrorIs(t, err, archive.ErrForbidden)
		require.Len(t, messages, 1, "the permitted stream is still served")
		require.Equal(t, order("acme", 1), messages[0].Stream)

		_, err = client.Heads(t.Context(), outbox.Selection{Tenants: []string{other.Tenant}, StreamTypes: []string{other.Type}}, outbox.Stream{})
		require.ErrorIs(t, err, archive.ErrForbidden)
	}
	heads, err := client.Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
	require.NoError(t, err)
	require.Len(t, heads, 1)
	require.Equal(t, order("acme", 1), heads[0].Stream)

	_, err = fetch(t.Context(), clientOf(t, handlerOf(t, store), archive.ClientConfig{Token: "some-unknown-token"}), whole(invoice))
	require.ErrorIs(t, err, archive.ErrForbidden)
	require.NotContains(t, err.Error(), "some-unknown-token")
}

func respond(handler http.Handler, method, path, token, body string) *httptest.ResponseRecorder {
	request, recorder := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
	request.Header.Set("Authorization", "Bearer "+token)
	handler.ServeHTTP(recorder, request)
	return recorder
}

func TestBadRequestsAreRefused(t *testing.T) {
	handler := handlerOf(t, testdb.Open(t, testdb.SQLiteURL(t)))
	for _, c := range []struct {
		method, path, token, body string
		status                    int
	}{
		{"POST", "/heads", "", "{}", 401},
		{"POST", "/other", allToken, "{}", 404},
		{"GET", "/heads", allToken, "", 405},
		{"POST", "/heads", allToken, `{"tenant":"acme"}`, 400},
		{"POST", "/heads", allToken, `{"tenants":["\u0000"]}`, 400},
		{"POST", "/fetch", allToken, `{"spans":[`, 400},
		{"POST", "/fetch", allToken, `{"spans":[` + strings.Repeat("{},", 1000) + `{}]}`, 400},
		{"POST", "/fetch", allToken, strings.Repeat(" ", 9<<20) + "{}", 400},
	} {
		require.Equal(t, c.status, respond(handler, c.method, c.path, c.token, c.body).Code, "%s %s %.30s", c.method, c.path, c.body)
	}
}

type cannedResponse []byte

func (c cannedResponse) RoundTrip(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(bytes.NewReader(c))}, nil
}

func cannedClient(t testing.TB, body []byte) *archive.Client {
	client, err := archive.NewClient("http://archive.invalid", archive.ClientConfig{Token: allToken, Transport: cannedResponse(body)})
	require.NoError(t, err)
	return client
}

func TestAResponseCutAnywhereIsAnOutage(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	testdb.Append(t, store, order("acme", 1), notes(2)...)
	body := respond(handlerOf(t, store), "POST", "/fetch", allToken, `{"spans":[{"tenant":"acme","stream_type":"order","stream_id":"1"}]}`).Body.Bytes()
	messages, err := fetch(t.Context(), cannedClient(t, body), whole(order("acme", 1)))
	require.NoError(t, err)
	require.Len(t, messages, 2)
	for cut := range len(body) - 1 {
		_, err := fetch(t.Context(), cannedClient(t, body[:cut]), whole(order("acme", 1)))
		require.True(t, retry.IsOutage(err), "cut at %d: %v", cut, err)
	}
	_, err = fetch(t.Context(), cannedClient(t, body), whole(order("acme", 2)))
	require.ErrorContains(t, err, "not asked for")

	body = respond(handlerOf(t, store), "POST", "/heads", allToken, `{}`).Body.Bytes()
	for cut := range len(body) - 1 {
		_, err := cannedClient(t, body[:cut]).Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
		require.True(t, retry.IsOutage(err), "cut at %d: %v", cut, err)
	}
}

func TestAFailingOrSilentServerIsAnOutage(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	require.NoError(t, store.Close())
	for name, handler := range map[string]http.Handler{
		"no database": handlerOf(t, store),
		"status 503":  http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(503) }),
		"silent": http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
		}),
	} {
		client := clientOf(t, handler, archive.ClientConfig{Token: allToken, Timeout: 200 * time.Millisecond})
		_, err := fetch(t.Context(), client, whole(order("acme", 1)))
		require.True(t, retry.IsOutage(err), "%s: %v", name, err)
		_, err = client.Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
		require.True(t, retry.IsOutage(err), "%s: %v", name, err)
	}
}

func TestHTTPSettingsAreChecked(t *testing.T) {
	all := []string{archive.All}
	for want, grants := range map[string][]archive.Grant{
		"at least one":   nil,
		"at least 16":    {{Token: "short", Tenants: all, StreamTypes: all}},
		"must list its":  {{Token: allToken, StreamTypes: all}},
		"Grants[1] repe": {{Token: allToken, Tenants: all, StreamTypes: all}, {Token: allToken, Tenants: all, StreamTypes: all}},
	} {
		_, err := archive.NewHandler(&outbox.Store{}, archive.HandlerConfig{Grants: grants})
		require.ErrorContains(t, err, want)
	}
	for _, url := range []string{"", "archive.invalid", "ftp://archive.invalid", "http://u:hunter2@archive.invalid"} {
		_, err := archive.NewClient(url, archive.ClientConfig{Token: allToken})
		require.ErrorContains(t, err, "the URL")
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func FuzzClient(f *testing.F) {
	f.Add([]byte(`{"message":{"id":"a","tenant":"acme","stream_type":"order","stream_id":"1","version":1,"type":"t","payload":""}}` + "\n" + `{"end":{}}`))
	f.Add([]byte(`{"end":{"pruned":[{"oldest":3}]}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		messages, _ := fetch(context.Background(), cannedClient(t, body), whole(order("acme", 1)))
		for _, m := range messages {
			require.NoError(t, m.Validate())
			require.Equal(t, order("acme", 1), m.Stream)
		}
	})
}
