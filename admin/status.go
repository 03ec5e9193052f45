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

// Status reads the status, at a cost that does not grow with the log. Along with
// an error for a database that cannot be read, it returns what the others hold.
func (a *Admin) Status(ctx context.Context) (Status, error) {
	status := Status{Routes: []Route{}, Consumers: []Consumer{}}
	var failures []error
	for _, d := range a.databases {
		log := Log{Database: d.Name}
		var routes []Route
		var consumers []Consumer
		err := d.view(ctx, func(tx *sqldb.Tx) (err error) {
			if log, err = readLog(d, tx); err == nil {
				routes, consumers, err = readOwners(tx, log)
			}
			for i := 0; i < len(routes) && err == nil; i++ {
				routes[i].Lag, err = routeLag(tx, log, routes[i])
			}
			return err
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

func readLog(d Database, tx *sqldb.Tx) (Log, error) {
	log := Log{Database: d.Name}
	err := tx.Row(`SELECT {now}, coalesce((SELECT max(position) FROM postrider.messages), 0),
		(SELECT stored_at FROM postrider.messages ORDER BY position DESC LIMIT 1)`).Scan(stored{&log.Now}, &log.Head, stored{&log.StoredAt})
	return log, err
}

// readOwners reads a database's routes and consumers, all but their lag.
func readOwners(tx *sqldb.Tx, log Log) (routes []Route, consumers []Consumer, err error) {
	holding := map[Owner]Progress{}
	err = tx.Query(func(rows *sql.Rows) error {
		var owner Owner
		var p Progress
		var oldest time.Time
		err := rows.Scan(&owner, &p.Held, &p.Dead, stored{&oldest})
		p.HeldSeconds = age(log.Now, oldest)
		holding[owner] = p
		return err
	}, `SELECT owner, count(*), count(*) FILTER (WHERE `+isDead+`), min(held_at) FROM postrider.held GROUP BY owner`)
	if err != nil {
		return nil, nil, err
	}
	progress := func(owner Owner, paused, alive bool, rate float64, rateAt time.Time) Progress {
		p := holding[owner]
		p.Database, p.Name, p.State = log.Database, owner.Name(), Stopped
		if paused {
			p.State = Paused
		} else if alive {
			p.State = Running
		}
		// The stored rate is an average that decays by e every ten seconds.
		p.Rate = math.Round(10*rate*math.Exp(-age(log.Now, rateAt)/10)) / 10
		return p
	}
	if routes, err = readRoutes(tx, log, progress); err != nil {
		return nil, nil, err
	}
	if consumers, err = readConsumers(tx, log, progress); err != nil {
		return nil, nil, err
	}
	projections, err := readProjections(tx, log.Database)
	for _, p := range projections {
		if i := slices.IndexFunc(consumers, func(c Consumer) bool { return c.Name == p.Consumer }); i >= 0 {
			consumers[i].NeedsRebuild, consumers[i].RebuildError = p.NeedsRebuild, p.RebuildError
		}
	}
	return routes, consumers, err
}

type progressFunc func(owner Owner, paused, alive bool, rate float64, rateAt time.Time) Progress

func readRoutes(tx *sqldb.Tx, log Log, progress progressFunc) (routes []Route, err error) {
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
		if r.Progress = progress(RouteOwner(r.Name), paused, leased, rate, savedAt); r.State == Running && r.Error != "" {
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

func readConsumers(tx *sqldb.Tx, log Log, progress progressFunc) (consumers []Consumer, err error) {
	err = tx.Query(func(rows *sql.Rows) error {
		var c Consumer
		var types []byte
		var paused bool
		var rate float64
		var oldestGap time.Time
		if err := rows.Scan(&c.Name, &types, stored{&c.startedAt}, &paused, stored{&c.SeenAt}, &rate, &c.Gaps, stored{&oldestGap}); err != nil {
			return err
		}
		c.Progress = progress(ConsumerOwner(c.Name), paused, log.Now.Sub(c.SeenAt) < consumerSilence, rate, c.SeenAt)
		c.GapSeconds = age(log.Now, oldestGap)
		err := json.Unmarshal(types, &c.types)
		consumers = append(consumers, c)
		return err
	}, `SELECT name, types, started_at, paused, seen_at, rate, coalesce(g.count, 0), g.oldest FROM postrider.consumers c
		LEFT JOIN (SELECT consumer, count(*) AS count, min(noticed_at) AS oldest FROM postrider.gaps GROUP BY consumer) g ON g.consumer = c.name
		ORDER BY name`)
	return consumers, err
}

// age is in seconds, and 0 for the zero time.
func age(now, then time.Time) float64 {
	if then.IsZero() {
		return 0
	}
	return max(now.Sub(then), time.Millisecond).Round(time.Millisecond).Seconds()
}

// Problems says, a sentence each, what needs an operator: dead letters, a route
// or consumer that is stopped or failing, and lag, gaps or held messages older than limit.
func (s Status) Problems(limit time.Duration) []string {
	problems := []string{}
	add := func(is bool, format string, args ...any) {
		if is {
			problems = append(problems, fmt.Sprintf(format, args...))
		}
	}
	check := func(owner Owner, p Progress) {
		add(p.State == Stopped, "%s is stopped: no process runs it", owner)
		add(p.Lag != nil && p.Lag.Seconds > limit.Seconds(), "%s is more than %s behind", owner, limit)
		add(p.Dead > 0, "%s has dead letters: %d", owner, p.Dead)
		add(p.Dead == 0 && p.HeldSeconds > limit.Seconds(), "%s has held messages for more than %s", owner, limit)
	}
	for _, log := range s.Logs {
		add(log.Error != "", "%s", log.Error)
		add(log.Head > 0 && len(s.Routes) == 0, "database %s has messages, and no route has ever run", log.Database)
	}
	for _, r := range s.Routes {
		check(RouteOwner(r.Name), r.Progress)
		add(r.Error != "", "%s cannot deliver: %s", RouteOwner(r.Name), r.Error)
		add(!r.LostCommitsAt.IsZero(), "%s found at %s that the database had lost commits", RouteOwner(r.Name), r.LostCommitsAt.Format(time.RFC3339))
	}
	for _, c := range s.Consumers {
		check(ConsumerOwner(c.Name), c.Progress)
		add(c.RebuildError != "", "%s cannot finish its rebuild: %s", ConsumerOwner(c.Name), c.RebuildError)
		add(c.NeedsRebuild != "", "%s needs a rebuild: %s", ConsumerOwner(c.Name), c.NeedsRebuild)
		add(c.GapSeconds > limit.Seconds(), "%s has had a gap for more than %s", ConsumerOwner(c.Name), limit)
	}
	return problems
}
