package reporting

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// maxWait is how long a request waits for a version.
const maxWait = 10 * time.Second

var errBehind = errors.New("the report has not reached that version yet")

// NewHandler serves one tenant's reports. The caller authenticates each request
// and passes it to the handler of its tenant, so none can name another's.
//
//	GET /reports/tickets/{id}
//	GET /reports/tickets?status=&assignee=&priority=&after=&limit=
//	GET /reports/statuses
//	GET /reports/assignees
//	GET /reports/days?from=&to=
//
// Each also takes wait_for=TICKET:VERSION, and then answers only once the report
// includes that change. A client passes what its last command returned, and so
// reads its own writes.
func NewHandler(reports *Reports, tenant string, logger *slog.Logger) http.Handler {
	mux := http.NewServeMux()
	route := func(pattern string, parameters []string, query func(*http.Request) (any, error)) {
		answer := func(r *http.Request) (any, error) {
			if err := checkParameters(r, append([]string{"wait_for"}, parameters...)); err != nil {
				return nil, err
			}
			if err := wait(r, reports, tenant); err != nil {
				return nil, err
			}
			return query(r)
		}
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			body, err := answer(r)
			status := statusOf(err)
			if status == http.StatusInternalServerError {
				logger.ErrorContext(r.Context(), "query failed", "route", pattern, "error", err)
				err = errors.New("internal error")
			}
			if err != nil {
				body = map[string]string{"error": err.Error()}
			}
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(status)
			_ = json.NewEncoder(w).Encode(body) // fails only if the client has gone
		})
	}
	route("GET /reports/tickets/{id}", nil, func(r *http.Request) (any, error) {
		return reports.Ticket(r.Context(), tenant, r.PathValue("id"))
	})
	route("GET /reports/tickets", []string{"status", "assignee", "priority", "after", "limit"}, func(r *http.Request) (any, error) {
		limit, err := strconv.Atoi(cmp.Or(r.FormValue("limit"), "0"))
		if err != nil {
			return nil, fmt.Errorf("%w: limit must be a number", ErrInvalid)
		}
		return reports.Tickets(r.Context(), tenant, Filter{Status: r.FormValue("status"), Assignee: r.FormValue("assignee"),
			Priority: r.FormValue("priority"), After: r.FormValue("after"), Limit: limit})
	})
	route("GET /reports/statuses", nil, func(r *http.Request) (any, error) {
		return reports.CountByStatus(r.Context(), tenant)
	})
	route("GET /reports/assignees", nil, func(r *http.Request) (any, error) {
		return reports.CountByAssignee(r.Context(), tenant)
	})
	route("GET /reports/days", []string{"from", "to"}, func(r *http.Request) (any, error) {
		return reports.Days(r.Context(), tenant, r.FormValue("from"), r.FormValue("to"))
	})
	return mux
}

// checkParameters keeps a misspelt filter from passing for no filter.
func checkParameters(r *http.Request, known []string) error {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	for name, values := range query {
		if !slices.Contains(known, name) || len(values) > 1 {
			return fmt.Errorf("%w: parameter %q is unknown or repeated; there are %s", ErrInvalid, name, strings.Join(known, ", "))
		}
	}
	text := fmt.Sprint(r.URL.Path, slices.Collect(maps.Values(query)))
	if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
		return fmt.Errorf("%w: the URL must be UTF-8 with no NUL", ErrInvalid)
	}
	return nil
}

func wait(r *http.Request, reports *Reports, tenant string) error {
	waitFor := r.FormValue("wait_for")
	if waitFor == "" {
		return nil
	}
	id, number, _ := strings.Cut(waitFor, ":")
	version, err := strconv.ParseInt(number, 10, 64)
	if err != nil || id == "" || version < 1 {
		return fmt.Errorf("%w: wait_for must be TICKET:VERSION, as in 7:3", ErrInvalid)
	}
	ctx, cancel := context.WithTimeout(r.Context(), maxWait)
	defer cancel()
	if err = reports.WaitForTicket(ctx, tenant, id, version); err != nil && ctx.Err() != nil {
		return errBehind
	}
	return err
}

func statusOf(err error) int {
	switch {
	case err == nil:
		return http.StatusOK
	case errors.Is(err, ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, errBehind):
		return http.StatusGatewayTimeout
	}
	return http.StatusInternalServerError
}
