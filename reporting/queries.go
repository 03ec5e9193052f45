package reporting

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// MaxPageSize is the largest Limit of a [Filter].
const MaxPageSize = 1000

// The ways in which a query is refused.
var (
	ErrNotFound = errors.New("no such ticket")
	ErrInvalid  = errors.New("invalid query")
)

// A Filter chooses tickets. An empty field allows every value.
type Filter struct {
	Status, Assignee, Priority string
	// After is the Next of the page before.
	After string
	// Limit is the size of the page, 100 by default.
	Limit int
}

// A Page is some tickets, and where the next page starts if there is one.
type Page struct {
	Tickets []Summary `json:"tickets"`
	Next    string    `json:"next,omitempty"`
}

// Ticket returns one of a tenant's tickets.
func (r *Reports) Ticket(ctx context.Context, tenant, id string) (Summary, error) {
	found, err := r.summaries(ctx, `tenant = $1 AND ticket_id = $2`, tenant, id)
	if len(found) == 0 {
		return Summary{}, cmp.Or(err, ErrNotFound)
	}
	return found[0], err
}

// Tickets returns a page of a tenant's tickets, the last opened first.
func (r *Reports) Tickets(ctx context.Context, tenant string, filter Filter) (Page, error) {
	limit := cmp.Or(filter.Limit, 100)
	micros, afterID, _ := strings.Cut(filter.After, "_")
	after, err := strconv.ParseInt(micros, 10, 64)
	afterTime := time.UnixMicro(after).UTC()
	switch {
	case limit < 1 || limit > MaxPageSize:
		return Page{}, fmt.Errorf("%w: limit must be from 1 to %d", ErrInvalid, MaxPageSize)
	case !slices.Contains([]string{"", "open", "in_progress", "resolved", "closed"}, filter.Status):
		return Page{}, fmt.Errorf("%w: status must be open, in_progress, resolved or closed", ErrInvalid)
	case !slices.Contains([]string{"", "low", "normal", "high", "urgent"}, filter.Priority):
		return Page{}, fmt.Errorf("%w: priority must be low, normal, high or urgent", ErrInvalid)
	case filter.After == "":
		afterTime = time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)
	case err != nil || afterID == "" || afterTime.Year() < 1 || afterTime.Year() > 9999:
		return Page{}, fmt.Errorf(`%w: after must be the "next" of an earlier page`, ErrInvalid)
	}
	// Only the filters that are set are named, so that the database can use their index.
	where, args := `tenant = $1 AND (opened_at, ticket_id) < ($2, $3)`, []any{tenant, afterTime, afterID, limit + 1}
	for _, f := range [][2]string{{"status", filter.Status}, {"assignee", filter.Assignee}, {"priority", filter.Priority}} {
		if f[1] != "" {
			args = append(args, f[1])
			where += fmt.Sprintf(" AND %s = $%d", f[0], len(args))
		}
	}
	found, err := r.summaries(ctx, where+` ORDER BY opened_at DESC, ticket_id DESC LIMIT $4`, args...)
	if len(found) <= limit {
		return Page{Tickets: found}, err
	}
	last := found[limit-1]
	return Page{Tickets: found[:limit], Next: fmt.Sprintf("%d_%s", last.OpenedAt.UnixMicro(), last.TicketID)}, err
}

func (r *Reports) summaries(ctx context.Context, where string, args ...any) ([]Summary, error) {
	found := []Summary{}
	err := r.each(ctx, func(rows *sql.Rows) error {
		var s Summary
		err := rows.Scan(&s.Tenant, &s.TicketID, &s.Subject, &s.Priority, &s.Status, &s.Assignee, &s.OpenedAt, &s.ClosedAt, &s.UpdatedAt, &s.LastEventID, &s.Version)
		// Drivers return times in the database's zone.
		if s.OpenedAt, s.UpdatedAt = s.OpenedAt.UTC(), s.UpdatedAt.UTC(); s.ClosedAt != nil {
			s.ClosedAt = new(s.ClosedAt.UTC())
		}
		found = append(found, s)
		return err
	}, `SELECT tenant, ticket_id, subject, priority, status, assignee, opened_at, closed_at, updated_at, last_event_id, version
		FROM ticket_summaries WHERE `+where, args...)
	return found, err
}

// CountByStatus counts a tenant's tickets in each status that has any.
func (r *Reports) CountByStatus(ctx context.Context, tenant string) (map[string]int64, error) {
	return r.counts(ctx, `SELECT status, count(*) FROM ticket_summaries WHERE tenant = $1 GROUP BY status`, tenant)
}

// CountByAssignee counts each assignee's tickets, and under "" those that have none.
func (r *Reports) CountByAssignee(ctx context.Context, tenant string) (map[string]int64, error) {
	return r.counts(ctx, `SELECT assignee, count(*) FROM ticket_summaries WHERE tenant = $1 GROUP BY assignee`, tenant)
}

func (r *Reports) counts(ctx context.Context, query, tenant string) (map[string]int64, error) {
	counts := map[string]int64{}
	err := r.each(ctx, func(rows *sql.Rows) error {
		var name string
		var count int64
		err := rows.Scan(&name, &count)
		counts[name] = count
		return err
	}, query, tenant)
	return counts, err
}

// Days returns a tenant's days that have a count, in order. The dates from and
// to are included, and either may be empty.
func (r *Reports) Days(ctx context.Context, tenant, from, to string) ([]Day, error) {
	from, to = cmp.Or(from, "0000-01-01"), cmp.Or(to, "9999-12-31")
	for _, date := range []string{from, to} {
		if _, err := time.Parse(time.DateOnly, date); err != nil {
			return nil, fmt.Errorf("%w: %q is not a date such as 2026-03-31", ErrInvalid, date)
		}
	}
	found := []Day{}
	err := r.each(ctx, func(rows *sql.Rows) error {
		day := Day{Tenant: tenant}
		err := rows.Scan(&day.Date, &day.Opened, &day.Closed)
		found = append(found, day)
		return err
	}, `SELECT date, opened, closed FROM ticket_days WHERE tenant = $1 AND date BETWEEN $2 AND $3 ORDER BY date`, tenant, from, to)
	return found, err
}

func (r *Reports) each(ctx context.Context, scan func(*sql.Rows) error, query string, args ...any) error {
	rows, err := r.db.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}
