package reporting_test

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/reporting"
)

func get(ctx context.Context, reports *reporting.Reports, tenant, path string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	reporting.NewHandler(reports, tenant, slog.New(slog.DiscardHandler)).ServeHTTP(response, httptest.NewRequestWithContext(ctx, "GET", path, nil))
	return response
}

// listed follows the pages, and returns their tickets' ids.
func (r *rig) listed(query string) (ids []string) {
	for after := ""; ; {
		response := get(r.t.Context(), r.Reports, "acme", "/reports/tickets?"+query+"&after="+after)
		require.Equal(r.t, http.StatusOK, response.Code, response.Body)
		var page reporting.Page
		require.NoError(r.t, json.Unmarshal(response.Body.Bytes(), &page))
		for _, ticket := range page.Tickets {
			ids = append(ids, ticket.TicketID)
		}
		if after = page.Next; after == "" {
			return ids
		}
	}
}

func TestQueries(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		contracttest.Deliver(t, r, slices.Concat(r.ticket("acme", ""), r.ticket("acme", "assign start resolve close"),
			r.ticket("acme", "reassign"), r.ticket("globex", "assign"), r.ticket("acme", "assign"))...)

		require.Equal(t, []string{"5", "3", "2", "1"}, r.listed(""))
		require.Equal(t, []string{"5", "3", "1"}, r.listed("status=open&limit=2"))
		require.Equal(t, []string{"5", "2"}, r.listed("assignee=agent-1&limit=1"))
		require.Equal(t, []string{"1", "3", "5"}, slices.Sorted(slices.Values(slices.Concat(r.listed("priority=high&status=open"), r.listed("priority=low&status=open")))))
		require.Empty(t, r.listed("priority=urgent"))
		require.Empty(t, r.listed("assignee=%27+OR+%27%27%3D%27"))

		for _, c := range []struct {
			tenant, path string
			status       int
			want         string
		}{
			{"acme", "/reports/tickets/2", 200, `"closed_at":"2026-03-02T15:00:00Z"`},
			{"acme", "/reports/statuses", 200, `{"closed":1,"open":3}`},
			{"acme", "/reports/assignees", 200, `{"":1,"agent-1":2,"agent-2":1}`},
			{"acme", "/reports/days?to=2026-03-01", 200, `[{"tenant":"acme","date":"2026-03-01","opened":2,"closed":0}]`},
			{"acme", "/reports/days?from=2026-03-02&to=2026-03-02", 200, `[{"tenant":"acme","date":"2026-03-02","opened":1,"closed":1}]`},

			{"globex", "/reports/tickets/2", 404, "no such ticket"},
			{"globex", "/reports/statuses", 200, `{"open":1}`},
			{"initech", "/reports/tickets", 200, `{"tickets":[]}`},
			{"initech", "/reports/days", 200, `[]`},
			{"globex", "/reports/tickets?tenant=acme", 400, "unknown"},

			{"acme", "/reports/tickets?status=done", 400, "status must be"},
			{"acme", "/reports/tickets?status=open&status=closed", 400, "repeated"},
			{"acme", "/reports/tickets?priority=HIGH", 400, "priority must be"},
			{"acme", "/reports/tickets?limit=1001", 400, "limit must be"},
			{"acme", "/reports/tickets?after=3", 400, "after must be"},
			{"acme", "/reports/tickets?after=9223372036854775807_3", 400, "after must be"},
			{"acme", "/reports/tickets?assignee=%ff", 400, "UTF-8"},
			{"acme", "/reports/tickets/%00", 400, "NUL"},
			{"acme", "/reports/days?from=01/02/2026", 400, "not a date"},
			{"acme", "/reports/statuses?wait_for=2", 400, "TICKET:VERSION"},
		} {
			response := get(t.Context(), r.Reports, c.tenant, c.path)
			require.Contains(t, response.Body.String(), c.want, c.path)
			require.Equal(t, c.status, response.Code, c.path)
		}
	})
}

func TestPagesKeepTheirPlaceAmongEqualAndCloseTimes(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		for _, r.step = range []time.Duration{0, 0, 0, time.Microsecond, 0, 99_999 * time.Microsecond, 900 * time.Millisecond} {
			r.deliver(r.ticket("acme", "")...)
		}
		for _, limit := range []string{"1", "2", "7"} {
			require.Equal(t, []string{"7", "6", "5", "4", "3", "2", "1"}, r.listed("limit="+limit))
		}
	})
}

func TestAClientReadsItsOwnWrite(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", "assign start")
		r.deliver(m[:2]...)
		answer := make(chan string, 1)
		go func() { answer <- get(t.Context(), r.Reports, "acme", "/reports/statuses?wait_for=1:3").Body.String() }()

		for tenant, version := range map[string]string{"acme": "3", "globex": "1"} {
			impatient, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
			response := get(impatient, r.Reports, tenant, "/reports/statuses?wait_for=1:"+version)
			cancel()
			require.Equal(t, http.StatusGatewayTimeout, response.Code)
		}
		require.Empty(t, answer)

		contracttest.Deliver(t, r.process(nil), m[2])
		require.JSONEq(t, `{"in_progress": 1}`, <-answer)
	})
}

func FuzzListParameters(f *testing.F) {
	f.Add("after=1772355600000000_1&limit=1")
	f.Add("after=-1_%00&status=open")
	reports, err := reporting.New(testdb.Open(f, testdb.SQLiteURL(f)), reporting.Config())
	require.NoError(f, err)
	require.NoError(f, reports.Migrate(f.Context()))
	handler := reporting.NewHandler(reports, "acme", slog.Default())
	f.Fuzz(func(t *testing.T, query string) {
		request, response := httptest.NewRequest("GET", "/reports/tickets", nil), httptest.NewRecorder()
		request.URL.RawQuery = "wait_for=&" + query // a second one is refused, and so none can wait
		handler.ServeHTTP(response, request)
		require.Contains(t, []int{http.StatusOK, http.StatusBadRequest}, response.Code)
	})
}
