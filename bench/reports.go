package main

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/reporting"
)

// benchReports times each query of the reporting API on one tenant's tickets, and on a tenth of them.
func benchReports(l *lab) {
	tickets := max(l.size(200_000), 2000)
	for _, dialect := range dialects {
		large, small := l.reportsAPI(dialect, tickets), l.reportsAPI(dialect, tickets/10)
		for _, q := range []struct {
			path string
			// rows is the size of the answer.
			rows func(answer reportAnswer) int
			want int
			// goal is flat for a page, and no worse than linear for a count.
			goal target
		}{
			{"tickets/7", reportAnswer.fields, 11, atMost(3)},
			{"tickets", reportAnswer.tickets, 100, atMost(3)},
			{"tickets?status=open", reportAnswer.tickets, 100, atMost(3)},
			{"tickets?priority=urgent", reportAnswer.tickets, 100, atMost(3)},
			{"tickets?assignee=agent-0", reportAnswer.tickets, 100, atMost(3)},
			{"statuses", reportAnswer.fields, 2, atMost(15)},
			{"assignees", reportAnswer.fields, 21, atMost(15)},
		} {
			ask := func(api *httptest.Server) func() float64 {
				return func() float64 {
					const requests = 10
					began := time.Now()
					for range requests {
						expect("the size of "+q.path, q.rows(getReport(api, q.path)), q.want)
					}
					return milliseconds(time.Since(began)) / requests
				}
			}
			l.report(fmt.Sprintf("%s, %s [a tenth]", on(dialect, "GET "+q.path), number(float64(tickets))), " ms", q.goal, l.medians(ask(large), ask(small))...)
		}
	}
}

// reportsAPI serves closed tickets, but for the oldest hundred, which a filter must find behind all the others.
func (l *lab) reportsAPI(dialect outbox.Dialect, tickets int) *httptest.Server {
	store := l.newStore(dialect)
	reports := get(reporting.New(store, reporting.Config()))
	must(reports.Migrate(l.ctx))
	l.exec(store, `WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < $1)
		INSERT INTO ticket_summaries (tenant, ticket_id, subject, priority, status, assignee, opened_at, updated_at, last_event_id, version)
		SELECT 'acme', CAST(i AS text), 'The printer is offline', 'low', CASE WHEN i <= 100 THEN 'open' ELSE 'closed' END,
			'agent-' || CASE WHEN i <= 100 THEN 0 ELSE 1 + i % 20 END, $2, $2, '', 1 FROM n`, tickets, time.Now().UTC())
	l.exec(store, `UPDATE ticket_summaries SET opened_at = $1, priority = 'urgent' WHERE status = 'open'`, time.Now().UTC().AddDate(-1, 0, 0))
	l.settle(store)
	api := httptest.NewServer(reporting.NewHandler(reports, "acme", slog.Default()))
	l.cleanup(api.Close)
	return api
}

type reportAnswer map[string]any

func (a reportAnswer) fields() int { return len(a) }

func (a reportAnswer) tickets() int {
	page, _ := a["tickets"].([]any)
	return len(page)
}

func getReport(api *httptest.Server, path string) (answer reportAnswer) {
	response, err := api.Client().Get(api.URL + "/reports/" + path)
	must(err)
	defer response.Body.Close()
	expect("the status of "+path, response.StatusCode, http.StatusOK)
	must(json.NewDecoder(response.Body).Decode(&answer))
	return answer
}
