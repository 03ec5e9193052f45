package admin

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

// Lag is the committed messages that a route or consumer has yet to take. Those
// it has set aside are counted as held instead.
type Lag struct {
	Messages int64 `json:"messages"`
	// Seconds is how long ago the oldest of them was appended.
	Seconds float64 `json:"seconds"`
	// Estimated marks a backlog that was too long to count. It is never zero.
	Estimated bool `json:"estimated"`
}

// The rows read for one figure. They bound the cost of a status.
const (
	routeSample    = 5000
	consumerSample = 500
	searchSample   = 20
	// sparseness is how many positions may be searched for each row of a sample.
	sparseness = 20
)

// selects is the condition that a route takes message t, given the arguments of [selecting].
const selects = `t.flags & $1 = 0 AND ($2 OR t.tenant = ANY($3)) AND ($4 OR t.stream_type = ANY($5))`

func selecting(s outbox.Selection, more ...any) []any {
	return append([]any{sqldb.FlagImported, len(s.Tenants) == 0, s.Tenants, len(s.StreamTypes) == 0, s.StreamTypes}, more...)
}

// routeLag counts what lies past the cursor, and what has committed late in its holes.
func routeLag(tx *sqldb.Tx, log Log, route Route) (*Lag, error) {
	unread := sqldb.NewSet("low bigint", "high bigint")
	for low, high := range route.cursor.Holes() {
		unread.Add(low, high)
	}
	unread.Add(route.Position+1, int64(math.MaxInt64))
	var lag Lag
	var sampled, last int64
	var oldest, oldestSampled time.Time
	err := tx.Row(`SELECT count(*), coalesce(max(position), 0), min(stored_at), count(*) FILTER (WHERE wanted), min(stored_at) FILTER (WHERE wanted)
		FROM (SELECT t.position, t.stored_at, `+selects+` AS wanted
			FROM `+tx.ProbeFirst("postrider.messages", "t.position BETWEEN s.low AND s.high", "t.position", "$6")+` LIMIT $6) m`,
		selecting(route.Streams, routeSample, unread)...).Scan(&sampled, &last, stored{&oldestSampled}, &lag.Messages, stored{&oldest})
	if lag.Estimated = sampled == routeSample && last < log.Head; lag.Estimated {
		lag.Messages = max(lag.Messages+(log.Head-max(last, route.Position))*lag.Messages/sampled, 1)
		if oldest.IsZero() {
			oldest = oldestSampled
		}
	}
	lag.Seconds = age(log.Now, oldest)
	return &lag, err
}

// consumerLag adds up a consumer's lag behind each log. A consumer keeps no
// position, because brokers reorder and it may follow several logs. So we take
// messages of the types it declares, and ask its tables which of them it has.
// The result is nil if no log has a recent message for it.
func (a *Admin) consumerLag(ctx context.Context, status Status, c Consumer) (total *Lag, err error) {
	home, _ := a.In(c.Database)
	for i, log := range status.Logs {
		search := lagSearch{ctx: ctx, source: a.databases[i], home: home.databases[0], consumer: c}
		for _, route := range status.Routes {
			if route.Database == log.Database {
				search.routes = append(search.routes, route)
			}
		}
		lag, err := search.lag(log)
		if err != nil {
			return nil, err
		}
		if total == nil {
			total = lag
		} else if lag != nil {
			*total = Lag{total.Messages + lag.Messages, max(total.Seconds, lag.Seconds), total.Estimated || lag.Estimated}
		}
	}
	return total, nil
}

type lagSearch struct {
	ctx          context.Context
	source, home Database
	consumer     Consumer
	routes       []Route
}

// lag counts within the newest messages. If the backlog runs past them, it finds
// by bisection where that begins.
func (s lagSearch) lag(log Log) (*Lag, error) {
	pending, relevant, err := s.sample(log.Head, consumerSample)
	if err != nil || len(relevant) == 0 {
		return nil, err
	}
	if len(pending) == 0 {
		return &Lag{}, nil
	}
	oldest, edge := pending[len(pending)-1], relevant[len(relevant)-1].Position
	lag := &Lag{Messages: int64(len(pending))}
	if oldest.Position == edge {
		for low, high := int64(0), edge-1; low < high; {
			middle := high - (high-low)/2
			if high-low <= searchSample {
				middle, low = high, high
			}
			earlier, _, err := s.sample(middle, searchSample)
			if err != nil {
				return nil, err
			}
			if len(earlier) == 0 {
				low = middle
			} else {
				oldest = earlier[len(earlier)-1]
				high = oldest.Position - 1
			}
		}
		lag.Estimated = oldest.Position < edge
		lag.Messages += (edge - oldest.Position) * lag.Messages / (log.Head - edge + 1)
	}
	lag.Seconds = age(log.Now, oldest.StoredAt)
	return lag, nil
}

// sample returns the last few messages for the consumer up to a position, newest
// first, and those of them that it has yet to take.
func (s lagSearch) sample(position int64, size int) (pending, relevant []Entry, err error) {
	err = s.source.view(s.ctx, func(tx *sqldb.Tx) (err error) {
		relevant, err = readEntries(s.source, tx, `WHERE position > $1 AND position <= $2 AND type = ANY($3) ORDER BY position DESC LIMIT $4`,
			position-int64(size*sparseness), position, s.consumer.types, size)
		return err
	})
	relevant = slices.DeleteFunc(relevant, func(e Entry) bool { return e.Imported || !s.reaches(e.Stream) })
	if err != nil || len(relevant) == 0 {
		return nil, nil, err
	}
	err = s.home.view(s.ctx, func(tx *sqldb.Tx) error {
		deliveries, err := readDeliveries(tx, s.consumer.Owner, relevant)
		tookLater := false
		for i, delivery := range deliveries {
			if delivery.Outcome != Pending {
				tookLater = true
			} else if !tookLater || relevant[i].StoredAt.After(s.consumer.startedAt) { // else it began at the log's end
				pending = append(pending, relevant[i])
			}
		}
		return err
	})
	return pending, relevant, err
}

// reaches guesses whether a stream is sent to the consumer: by the route of its
// own name if there is one, and otherwise by any route.
func (s lagSearch) reaches(stream outbox.Stream) bool {
	if i := slices.IndexFunc(s.routes, func(r Route) bool { return r.Name == s.consumer.Name }); i >= 0 {
		return s.routes[i].Streams.Contains(stream)
	}
	return len(s.routes) == 0 || slices.ContainsFunc(s.routes, func(r Route) bool { return r.Streams.Contains(stream) })
}
