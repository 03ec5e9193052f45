package tickets

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/postrider/postrider/outbox"
)

// ErrNotFound reports that a tenant has no such ticket.
var ErrNotFound = errors.New("no such ticket")

// A Repository keeps tickets in the table "tickets" of a store's database.
type Repository struct {
	store *outbox.Store
}

// NewRepository returns a repository that appends its events to store.
func NewRepository(store *outbox.Store) *Repository { return &Repository{store: store} }

// Migrate creates the outbox's tables and the tickets table.
func (r *Repository) Migrate(ctx context.Context) error {
	if err := r.store.Migrate(ctx); err != nil {
		return err
	}
	lock, id, timestamp := "", "INTEGER PRIMARY KEY AUTOINCREMENT", "timestamp"
	if r.store.Dialect() == outbox.Postgres {
		lock = "SELECT pg_advisory_xact_lock(hashtext('tickets'));" // concurrent CREATE TABLEs race
		id, timestamp = "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", "timestamptz"
	}
	return r.transact(ctx, func(tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, lock+fmt.Sprintf(`CREATE TABLE IF NOT EXISTS tickets (
			id         %s,
			tenant     text NOT NULL,
			requester  text NOT NULL,
			subject    text NOT NULL,
			priority   text NOT NULL,
			status     text NOT NULL,
			assignee   text NOT NULL DEFAULT '',
			opened_at  %[2]s NOT NULL,
			closed_at  %[2]s,
			updated_at %[2]s NOT NULL,
			version    bigint NOT NULL DEFAULT 0,
			UNIQUE (tenant, id))`, id, timestamp))
		return err
	})
}

// Add stores a ticket from [Open] and gives it its id. After an error the ticket
// is unchanged, and Add can be tried again.
func (r *Repository) Add(ctx context.Context, t *Ticket) error {
	s := t.state
	if s.ID != 0 || t.events.Len() == 0 {
		return fmt.Errorf("%w: only a ticket that is new from Open can be added", ErrInvalid)
	}
	s.Version = int64(t.events.Len())
	err := r.transact(ctx, func(tx *sql.Tx) error {
		err := tx.QueryRowContext(ctx, `
			INSERT INTO tickets (tenant, requester, subject, priority, status, assignee, opened_at, closed_at, updated_at, version)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) RETURNING id`,
			s.Tenant, s.Requester, s.Subject, s.Priority, s.Status, s.Assignee, s.OpenedAt, s.ClosedAt, s.UpdatedAt, s.Version).Scan(&s.ID)
		if err != nil {
			return err
		}
		// Only now can the events be built, because they carry the id.
		_, err = r.store.Append(ctx, tx, s.Stream(), outbox.NewStream, t.events.Events(s.ID)...)
		return err
	})
	if err != nil {
		return err
	}
	t.state = s
	t.events.Clear()
	return nil
}

// Update loads a ticket, runs commands on it, and stores the result. If another
// update commits in between, it stores nothing and returns an
// [*outbox.ConflictError]. commands may run twice, and so should touch only the ticket.
func (r *Repository) Update(ctx context.Context, tenant string, id ID, commands func(*Ticket) error) (State, error) {
	state, err := r.update(ctx, tenant, id, commands)
	if conflict, ok := errors.AsType[*outbox.ConflictError](err); ok && conflict.Expected == outbox.NewStream {
		return r.update(ctx, tenant, id, commands) // a backfill came between, which is no reason to refuse
	}
	return state, err
}

func (r *Repository) update(ctx context.Context, tenant string, id ID, commands func(*Ticket) error) (State, error) {
	var t Ticket
	err := r.transact(ctx, func(tx *sql.Tx) (err error) {
		if t.state, err = scan(tx.QueryRowContext(ctx, selectTicket, tenant, id)); err != nil {
			return err
		}
		if t.state.Version == 0 {
			t.events.Raise(baselineOf(t.state)) // the backfill has yet to reach it
		}
		if err := commands(&t); err != nil || t.events.Len() == 0 {
			return err
		}
		// The append checks the version and locks the stream, which guards the row too.
		s := &t.state
		if s.Version, err = r.store.Append(ctx, tx, s.Stream(), s.Version, t.events.Events(id)...); err != nil {
			return err
		}
		_, err = tx.ExecContext(ctx, `
			UPDATE tickets SET status = $1, assignee = $2, closed_at = $3, updated_at = $4, version = $5 WHERE id = $6`,
			s.Status, s.Assignee, s.ClosedAt, s.UpdatedAt, s.Version, id)
		return err
	})
	if err != nil {
		return State{}, err
	}
	return t.state, nil
}

// Get returns one of a tenant's tickets.
func (r *Repository) Get(ctx context.Context, tenant string, id ID) (State, error) {
	return scan(r.store.DB().QueryRowContext(ctx, selectTicket, tenant, id))
}

// List returns up to limit of a tenant's tickets whose ids follow after, by id.
func (r *Repository) List(ctx context.Context, tenant string, after ID, limit int) ([]State, error) {
	return list(ctx, r.store.DB(), `tenant = $1 AND id > $2 ORDER BY id LIMIT $3`, tenant, after, limit)
}

const (
	selectTickets = `SELECT id, tenant, requester, subject, priority, status, assignee, opened_at, closed_at, updated_at, version FROM tickets `
	selectTicket  = selectTickets + `WHERE tenant = $1 AND id = $2`
)

func scan(row interface{ Scan(...any) error }) (s State, err error) {
	err = row.Scan(&s.ID, &s.Tenant, &s.Requester, &s.Subject, &s.Priority, &s.Status, &s.Assignee, &s.OpenedAt, &s.ClosedAt, &s.UpdatedAt, &s.Version)
	if errors.Is(err, sql.ErrNoRows) {
		return State{}, ErrNotFound
	}
	// Drivers return times in the database's zone.
	s.OpenedAt, s.UpdatedAt = s.OpenedAt.UTC(), s.UpdatedAt.UTC()
	if s.ClosedAt != nil {
		s.ClosedAt = new(s.ClosedAt.UTC())
	}
	return s, err
}

type querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

func list(ctx context.Context, db querier, where string, args ...any) ([]State, error) {
	rows, err := db.QueryContext(ctx, selectTickets+`WHERE `+where, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	states := []State{}
	for rows.Next() {
		s, err := scan(rows)
		if err != nil {
			return nil, err
		}
		states = append(states, s)
	}
	return states, rows.Err()
}

func (r *Repository) transact(ctx context.Context, work func(*sql.Tx) error) error {
	tx, err := r.store.DB().BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback()
	if err := work(tx); err != nil {
		return err
	}
	return tx.Commit()
}
