package check

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"

	"github.com/nats-io/nats.go/jetstream"
)

// Watch adds triggers that record a saved cursor or a summary going backwards,
// which a later write would otherwise cover up.
func Watch(ctx context.Context, tickets, reporting *sql.DB) error {
	watch := func(db *sql.DB, table, when, describe string) error {
		_, err := db.ExecContext(ctx, fmt.Sprintf(`
			CREATE TABLE setbacks (what text);
			CREATE FUNCTION note_setback() RETURNS trigger LANGUAGE plpgsql AS $$
				BEGIN INSERT INTO setbacks VALUES (concat(%s)); RETURN NULL; END $$;
			CREATE TRIGGER note_setback AFTER UPDATE ON %s FOR EACH ROW WHEN (%s) EXECUTE FUNCTION note_setback()`, describe, table, when))
		return err
	}
	return errors.Join(
		watch(tickets, "postrider.routes", "NEW.position < OLD.position AND NEW.epoch = OLD.epoch",
			`'from ', OLD.position, ' to ', NEW.position, ' in epoch ', NEW.epoch`),
		watch(reporting, "ticket_summaries", "NEW.version <= OLD.version",
			`NEW.tenant, '/', NEW.ticket_id, ' from version ', OLD.version, ' to ', NEW.version`))
}

// Gather reads the evidence from a system at rest.
func Gather(ctx context.Context, tickets, reporting *sql.DB, broker jetstream.Stream) (Evidence, error) {
	e := Evidence{Commands: map[int64]bool{}, Summaries: map[Ticket]Summary{}, Days: map[Day]Totals{}}
	var (
		command  int64
		text     string
		event    Event
		ticket   Ticket
		s        Summary
		closedAt sql.NullTime
		day      Day
		totals   Totals
	)
	events := func(db *sql.DB, query string, into *[]Event) error {
		return each(ctx, db, query, func() { *into = append(*into, event) },
			&event.Ticket.Tenant, &event.Ticket.ID, &event.Version, &event.ID, &event.Type, &event.Payload)
	}
	texts := func(db *sql.DB, query string, into *[]string) error {
		return each(ctx, db, query, func() { *into = append(*into, text) }, &text)
	}
	const held = `SELECT split_part(lane, '/', 1), split_part(lane, '/', 3), version, id, type, payload FROM postrider.held`
	err := errors.Join(
		each(ctx, tickets, `SELECT id FROM commands`, func() { e.Commands[command] = true }, &command),
		events(tickets, `SELECT tenant, stream_id, version, id, type, payload FROM postrider.messages ORDER BY position`, &e.Log),
		events(tickets, held, &e.HeldByRelay),
		events(reporting, held, &e.HeldByReporting),
		texts(tickets, `SELECT what FROM setbacks`, &e.CursorSetbacks),
		texts(reporting, `SELECT what FROM setbacks`, &e.SummarySetbacks),
		texts(reporting, `SELECT id FROM postrider.inbox`, &e.Inbox),
		each(ctx, reporting, `SELECT tenant, ticket_id, subject, priority, status, assignee, last_event_id, opened_at, closed_at, updated_at, version
			FROM ticket_summaries`, func() {
			s.OpenedAt, s.ClosedAt, s.UpdatedAt = s.OpenedAt.UTC(), closedAt.Time.UTC(), s.UpdatedAt.UTC()
			e.Summaries[ticket] = s
		}, &ticket.Tenant, &ticket.ID, &s.Subject, &s.Priority, &s.Status, &s.Assignee, &s.LastEventID, &s.OpenedAt, &closedAt, &s.UpdatedAt, &s.Version),
		each(ctx, reporting, `SELECT tenant, date, opened, closed FROM ticket_days`, func() { e.Days[day] = totals },
			&day.Tenant, &day.Date, &totals.Opened, &totals.Closed))
	if err == nil {
		e.Broker, err = readBroker(ctx, broker)
	}
	return e, err
}

// each scans every row into columns, and calls scanned.
func each(ctx context.Context, db *sql.DB, query string, scanned func(), columns ...any) error {
	rows, err := db.QueryContext(ctx, query)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := rows.Scan(columns...); err != nil {
			return err
		}
		scanned()
	}
	return rows.Err()
}

func readBroker(ctx context.Context, stream jetstream.Stream) ([]Event, error) {
	info, err := stream.Info(ctx)
	if err != nil {
		return nil, err
	}
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return nil, err
	}
	messages, err := consumer.Messages(jetstream.PullMaxMessages(10000))
	if err != nil {
		return nil, err
	}
	defer messages.Stop()
	events := make([]Event, info.State.Msgs)
	for i := range events {
		message, err := messages.Next(jetstream.NextContext(ctx))
		if err != nil {
			return nil, fmt.Errorf("message %d of the broker's %d: %w", i+1, len(events), err)
		}
		header := message.Headers().Get
		version, _ := strconv.ParseInt(header("ce-streamversion"), 10, 64) // 0 matches nothing that was written
		events[i] = Event{Ticket{header("ce-tenant"), header("ce-subject")}, version, header("ce-id"), header("ce-type"), string(message.Data())}
	}
	return events, nil
}
