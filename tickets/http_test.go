package tickets_test

import (
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/tickets"
)

func call(repository *tickets.Repository, tenant, request, body string) *httptest.ResponseRecorder {
	method, path, _ := strings.Cut(request, " ")
	response := httptest.NewRecorder()
	tickets.NewHandler(repository, tenant, slog.New(slog.DiscardHandler)).ServeHTTP(response, httptest.NewRequest(method, path, strings.NewReader(body)))
	return response
}

func TestHTTPAPI(t *testing.T) {
	const ticket = `{"requester": "requester-1", "subject": "It's <b>broken</b>; é"}`
	testdb.Each(t, func(t *testing.T, store *outbox.Store) {
		repository := migrated(t, store)
		for _, step := range []struct {
			tenant, request, body string
			status                int
			want                  string
		}{
			{"acme", "POST /tickets", ticket, 201, `"ticket_id":"1"`},
			{"acme", "POST /tickets", "\ufeff" + ticket + "\r\n", 201, `"priority":"normal"`},
			{"acme", "POST /tickets/1/start", "", 409, "no assignee"},
			{"acme", "POST /tickets/1/assign", `{"assignee": "agent-1", "expected_version": 2}`, 409, "at version 1, not the expected 2"},
			{"acme", "POST /tickets/1/assign", `{"assignee": "agent-1", "expected_version": 1}`, 200, `"version":2`},
			{"acme", "POST /tickets/1/assign", `{"assignee": "agent-1"}`, 200, `"version":2`},
			{"acme", "POST /tickets/1/start", "", 200, `"status":"in_progress"`},
			{"acme", "POST /tickets/1/resolve", "{}", 200, `"status":"resolved"`},
			{"acme", "POST /tickets/1/close", "", 200, `"closed_at":"20`},
			{"acme", "POST /tickets/1/reopen", "", 200, `"closed_at":null`},
			{"acme", "GET /tickets/1", "", 200, `"version":6`},
			{"acme", "GET /tickets?limit=1", "", 200, `"next":"1"`},
			{"acme", "GET /tickets?limit=1&after=1", "", 200, `{"tickets":[{"ticket_id":"2"`},

			{"globex", "GET /tickets", "", 200, `{"tickets":[]}`},
			{"globex", "GET /tickets/1", "", 404, "no such ticket"},
			{"globex", "POST /tickets/1/start", "", 404, "no such ticket"},
			{"globex", "POST /tickets", `{"tenant": "acme"}`, 400, `unknown field \"tenant\"`},

			{"acme", "GET /tickets/one", "", 404, "no such ticket"},
			{"acme", "GET /tickets?limit=1001", "", 400, "limit must be from 1 to 1000"},
			{"acme", "GET /tickets?after=x", "", 400, "after must be"},
			{"acme", "POST /tickets", "", 400, "subject is empty"},
			{"acme", "POST /tickets", ticket[:20], 400, "unexpected EOF"},
			{"acme", "POST /tickets", ticket + ticket, 400, "more than one JSON value"},
			{"acme", "POST /tickets", "{\"requester\": \"r\", \"subject\": \"caf\xe9\"}", 400, "invalid UTF-8"},
			{"acme", "POST /tickets", `{"subject": "` + strings.Repeat("x", tickets.MaxBodyBytes), 413, "too large"},
		} {
			response := call(repository, step.tenant, step.request, step.body)
			require.Contains(t, response.Body.String(), step.want, step.request)
			require.Equal(t, step.status, response.Code, step.request)
		}
		require.Len(t, testdb.ReadAll(t, store), 7, "a refused command appends nothing")

		require.NoError(t, store.Close())
		require.JSONEq(t, `{"error": "internal error"}`, call(repository, "acme", "GET /tickets", "").Body.String())
	})
}

func FuzzOpenBody(f *testing.F) {
	f.Add(`{"requester": "r", "subject": "s", "priority": "low"}`)
	f.Add(`{"requester": "\u0000", "subject": 1}`)
	repository := tickets.NewRepository(testdb.Open(f, testdb.SQLiteURL(f)))
	require.NoError(f, repository.Migrate(f.Context()))
	f.Fuzz(func(t *testing.T, body string) {
		response := call(repository, "acme", "POST /tickets", body)
		require.Less(t, response.Code, http.StatusInternalServerError)
		require.True(t, json.Valid(response.Body.Bytes()))
	})
}
