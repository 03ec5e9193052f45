package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
)

// check compares a tenant's report with what its rows in the tickets table imply.
// It reads no event. It returns the number of tickets.
func check(ctx context.Context, repository *tickets.Repository, reports *reporting.Reports, tenant string) (int, error) {
	want, wantDays := map[string]reporting.Summary{}, map[string]reporting.Day{}
	count := func(at time.Time, opened, closed int64) {
		date := at.Format(time.DateOnly)
		wantDays[date] = reporting.Day{Tenant: tenant, Date: date, Opened: wantDays[date].Opened + opened, Closed: wantDays[date].Closed + closed}
	}
	for after := tickets.ID(0); ; {
		states, err := repository.List(ctx, tenant, after, tickets.MaxPageSize)
		if err != nil {
			return 0, err
		}
		if len(states) == 0 {
			break
		}
		for _, s := range states {
			after = s.ID
			want[s.ID.String()] = reporting.Summary{Tenant: tenant, TicketID: s.ID.String(), Subject: s.Subject, Priority: string(s.Priority),
				Status: string(s.Status), Assignee: s.Assignee, OpenedAt: s.OpenedAt, ClosedAt: s.ClosedAt, UpdatedAt: s.UpdatedAt, Version: s.Version}
			if count(s.OpenedAt, 1, 0); s.ClosedAt != nil {
				count(*s.ClosedAt, 0, 1)
			}
		}
	}

	got, gotDays := map[string]reporting.Summary{}, map[string]reporting.Day{}
	for filter := (reporting.Filter{Limit: reporting.MaxPageSize}); ; {
		page, err := reports.Tickets(ctx, tenant, filter)
		if err != nil {
			return 0, err
		}
		for _, summary := range page.Tickets {
			summary.LastEventID = "" // a ticket's row does not know it
			got[summary.TicketID] = summary
		}
		if filter.After = page.Next; page.Next == "" {
			break
		}
	}
	days, err := reports.Days(ctx, tenant, "", "")
	for _, day := range days {
		gotDays[day.Date] = day
	}
	return len(want), errors.Join(err, differences(tenant+", ticket", want, got), differences(tenant+", day", wantDays, gotDays))
}

// differences counts the rows that differ, and shows the first.
func differences[Row any](kind string, want, got map[string]Row) error {
	differing := maps.Clone(want)
	maps.Copy(differing, got)
	maps.DeleteFunc(differing, func(key string, _ Row) bool { return reflect.DeepEqual(want[key], got[key]) })
	if len(differing) == 0 {
		return nil
	}
	first := slices.Sorted(maps.Keys(differing))[0]
	show := func(rows map[string]Row) []byte {
		if row, ok := rows[first]; ok {
			text, _ := json.Marshal(row)
			return text
		}
		return []byte("nothing")
	}
	return fmt.Errorf("%s %s (the first of %d):\nthe tickets say %s\nthe report says %s", kind, first, len(differing), show(want), show(got))
}
