package admin

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

// Status is the state of every log, route and consumer. It is worked out from
// the tables, so it is as true when the processes are dead as when they run.
type Status struct {
	Logs      []Log      `json:"logs"`
	Routes    []Route    `json:"routes"`
	Consumers []Consumer `json:"consumers"`
}

// A Log is one database's outbox.
type Log struct {
	Database string `json:"database"`
	// Head is the highest position, and StoredAt is when that was appended.
	Head     int64     `json:"head"`
	StoredAt time.Time `json:"stored_at,omitzero"`
	// Now is the database's clock, against which ages are measured.
	Now time.Time `json:"now,omitzero"`
	// Error says why the database could not be read. Its routes and consumers are then missing.
	Error string `json:"error,omitempty"`
}

// State is what a route or a consumer is doing.
type State string

// The states.
const (
	Running State = "running"
	Failing State = "failing" // it has a process, which cannot deliver
	Paused  State = "paused"
	Stopped State = "stopped" // no process runs it
)

// Progress is what routes and consumers have in common.
type Progress struct {
	Database string `json:"database"`
	Owner    Owner  `json:"owner"`
	Name     string `json:"name"`
	State    State  `json:"state"`
	// Lag is nil where it cannot be known.
	Lag *Lag `json:"lag"`
	// Rate is in messages a second, over about the last ten seconds.
	Rate float64 `json:"rate"`
	// Held counts all messages set aside, and Dead those that wait for an operator.
	Held int64 `json:"held"`
	Dead int64 `json:"dead"`
	// HeldSeconds is how long the oldest of them has been held.
	HeldSeconds float64 `json:"held_seconds"`
}

// A Route is the status of one of the relay's routes.
type Route struct {
	Progress
	// Leader is the process that holds the lease, if one does.
	Leader   string           `json:"leader"`
	Streams  outbox.Selection `json:"streams"`
	Position int64            `json:"position"`
	Sent     int64            `json:"sent"`
	// Error is why it is not moving, or was not when it last ran.
	Error string `json:"error,omitempty"`
	// LostCommitsAt is when it last found that the database had lost commits.
	LostCommitsAt time.Time `json:"lost_commits_at,omitzero"`

	cursor outbox.Cursor
	// It last passed over the positions above skippedFrom, up to skippedTo.
	skippedFrom, skippedTo int64
}

// A Consumer is the status of a consumer, across all its processes.
type Consumer struct {
	Progress
	// SeenAt is when a process last ran it.
	SeenAt time.Time `json:"seen_at,omitzero"`
	Gaps   int64     `json:"gaps"`
	// GapSeconds is the age of the oldest gap.
	GapSeconds float64 `json:"gap_seconds"`
	// NeedsRebuild says why its projections' rows may not be what its code would make.
	NeedsRebuild string `json:"needs_rebuild,omitempty"`
	// RebuildError says why its latest rebuild failed, or is not moving.
	RebuildError string `json:"rebuild_error,omitempty"`

	types     []string
	startedAt time.Time
}

// consumerSilence is how long a consumer may go unseen before it counts as stopped.
const consumerSilence = 10 * time.Second

// Status counts what is held, and reads only samples of the log. Along with an
// error for a database that cannot be read, it returns what the others hold.
func (a *Admin) Status(ctx context.Context) (Status, error) {
	status := Status{Routes: []Route{}, Consumers: []Consumer{}}
	var failures []error
	for _, d := range a.databases {
		log := Log{Database: d.Name}
		var routes []Route
		var consumers []Consumer
		err := d.view(ctx, func(tx *sqldb.Tx) (err error) {
			if log, routes, consumers, err = readOwners(d, tx); err != nil {
				return err
			}
			return readBacklogs(tx, log, routes, consumers)
		})
		if err != nil {
			log.Error, failures = err.Error(), append(failures, err)
		} else {
			status.Routes, status.Consumers = append(status.Routes, routes...), append(status.Consumers, consumers...)
		}
		status.Logs = append(status.Logs, log)
	}
	// A log that cannot be read may hold any consumer's backlog.
	for i := 0; i < len(status.Consumers) && len(failures) == 0; i++ {
		var err error
		if status.Consumers[i].Lag, err = a.consumerLag(ctx, status, status.Consumers[i]); err != nil {
			failures = append(failures, err)
		}
	}
	return status, errors.Join(failures...)
}

// Usage returns the room that each database takes and how far retention can go, by name.
func (a *Admin) Usage(ctx context.Context) (map[string]archive.Usage, error) {
	usage := map[string]archive.Usage{}
	for _, d := range a.databases {
		measured, err := archive.Measure(ctx, d.Store)
		if err != nil {
			return usage, d.explain(err)
		}
		usage[d.Name] = measured
	}
	return usage, nil
}

// readOwners reads a database's log, routes and consumers, but nothing that takes counting.
func readOwners(d Database, tx *sqldb.Tx) (log Log, routes []Route, consumers []Consumer, err error) {
	log.Database = d.Name
	err = tx.Row(`SELECT {now}, coalesce((SELECT max(position) FROM postrider.messages), 0),
		(SELECT stored_at FROM postrider.messages ORDER BY position DESC LIMIT 1)`).Scan(stored{&log.Now}, &log.Head, stored{&log.StoredAt})
	if err == nil {
		routes, err = readRoutes(tx, log)
	}
	if err == nil {
		consumers, err = readConsumers(tx, log)
	}
	return log, routes, consumers, err
}

// readBacklogs adds to the routes and consumers all that waits for them in their own database.
func readBacklogs(tx *sqldb.Tx, log Log, routes []Route, consumers []Consumer) error {
	projections, err := readProjections(tx, log.Database)
	for i := 0; i < len(routes) && err == nil; i++ {
		if routes[i].Lag, err = routeLag(tx, log, routes[i]); err == nil {
			err = routes[i].countHeld(tx, log)
		}
	}
	for i := 0; i < len(consumers) && err == nil; i++ {
		c := &consumers[i]
		if j := slices.IndexFunc(projections, func(p Projection) bool { return p.Consumer == c.Name }); j >= 0 {
			c.NeedsRebuild, c.RebuildError = projections[j].NeedsRebuild, projections[j].RebuildError
		}
		var oldest time.Time
		err = tx.Row(`SELECT count(*), min(noticed_at) FROM postrider.gaps WHERE consumer = $1`, c.Name).Scan(&c.Gaps, stored{&oldest})
		if c.GapSeconds = age(log.Now, oldest); err == nil {
			err = c.countHeld(tx, log)
		}
	}
	return err
}

func (p *Progress) countHeld(tx *sqldb.Tx, log Log) error {
	var oldest time.Time
	err := tx.Row(`SELECT count(*), count(*) FILTER (WHERE `+isDead+`), min(held_at) FROM postrider.held WHERE owner = $1`,
		string(p.Owner)).Scan(&p.Held, &p.Dead, stored{&oldest})
	p.HeldSeconds = age(log.Now, oldest)
	return err
}

func newProgress(log Log, owner Owner, paused, alive bool, rate float64, rateAt time.Time) Progress {
	p := Progress{Database: log.Database, Owner: owner, Name: owner.Name(), State: Stopped}
	if paused {
		p.State = Paused
	} else if alive {
		p.State = Running
	}
	// The stored rate is an average that decays by e every ten seconds.
	p.Rate = math.Round(10*rate*math.Exp(-age(log.Now, rateAt)/10)) / 10
	return p
}

func readRoutes(tx *sqldb.Tx, log Log) (routes []Route, err error) {
	err = tx.Query(func(rows *sql.Rows) error {
		var r Route
		var selection, cursor []byte
		var paused, leased bool
		var rate float64
		var savedAt time.Time
		if err := rows.Scan(&r.Name, &selection, &cursor, &r.Position, &r.Leader, &leased, &paused, &r.Sent, &rate, stored{&savedAt},
			&r.Error, stored{&r.LostCommitsAt}, &r.skippedFrom, &r.skippedTo); err != nil {
			return err
		}
		if err := errors.Join(json.Unmarshal(selection, &r.Streams), r.cursor.UnmarshalBinary(cursor)); err != nil {
			return fmt.Errorf("route %q: %w", r.Name, err)
		}
		if r.Progress = newProgress(log, RouteOwner(r.Name), paused, leased, rate, savedAt); r.State == Running && r.Error != "" {
			r.State = Failing
		}
		if !leased {
			r.Leader = ""
		}
		routes = append(routes, r)
		return nil
	}, `SELECT name, selection, cursor, position, leader, lease_until > {now}, paused, sent, rate, saved_at, error, rewound_at,
		skipped_from, skipped_to FROM postrider.routes ORDER BY name`)
	return routes, err
}

func readConsumers(tx *sqldb.Tx, log Log) (consumers []Consumer, err error) {
	err = tx.Query(func(rows *sql.Rows) error {
		var c Consumer
		var types []byte
		var paused bool
		var rate float64
		if err := rows.Scan(&c.Name, &types, stored{&c.startedAt}, &paused, stored{&c.SeenAt}, &rate); err != nil {
			return err
		}
		c.Progress = newProgress(log, ConsumerOwner(c.Name), paused, log.Now.Sub(c.SeenAt) < consumerSilence, rate, c.SeenAt)
		err := json.Unmarshal(types, &c.types)
		consumers = append(consumers, c)
		return err
	}, `SELECT name, types, started_at, paused, seen_at, rate FROM postrider.consumers ORDER BY name`)
	return consumers, err
}

// age is in seconds, and 0 for the zero time.
func age(now, then time.Time) float64 {
	if then.IsZero() {
		return 0
	}
	return max(now.Sub(then), time.Millisecond).Round(time.Millisecond).Seconds()
}
