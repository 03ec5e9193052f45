package console

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/postrider/postrider/admin"
)

const (
	statusLife = time.Second
	// attentionAge is the default of "postrider status --max-age".
	attentionAge = time.Minute
)

// A watch shares one reading of the status among all open pages, and keeps the
// recent ones for the charts.
type watch struct {
	reading sync.Mutex
	latest  atomic.Pointer[snapshot]
	// expired is set by an action, whose effect should show at once.
	expired atomic.Bool
}

// A snapshot is a status, with its totals and the samples that led up to it.
type snapshot struct {
	admin.Status
	Problems         []problem
	Owners           []ownerRow
	Dead, Held, Gaps int64
	GapSeconds       float64
	// Lag is the longest.
	Lag admin.Lag
	// Partial is set if a database could not be read, so that the totals may be too low.
	Partial bool
	at      time.Time
	history []sample
}

type problem struct{ Text, Link string }

var problemPages = map[admin.ProblemKind]string{admin.HeldProblem: "dead", admin.GapProblem: "gaps", admin.RebuildProblem: "rebuilds"}

type ownerRow struct {
	admin.Progress
	Gaps  int64
	Error string
}

type sample struct {
	at     time.Time
	heads  int64
	owners []ownerRow
}

// recent never waits. It is empty if there has been no reading lately.
func (w *watch) recent() snapshot {
	if s := w.latest.Load(); s != nil && time.Since(s.at) < 10*statusLife {
		return *s
	}
	return snapshot{}
}

func (w *watch) read(ctx context.Context, ops *admin.Admin) snapshot {
	w.reading.Lock()
	defer w.reading.Unlock()
	last := cmp.Or(w.latest.Load(), &snapshot{})
	if !w.expired.Swap(false) && time.Since(last.at) < statusLife {
		return *last
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout) // others wait for this reading too
	defer cancel()
	s := summarize(ops.Status(ctx))
	now := sample{at: time.Now(), owners: s.Owners}
	s.history = slices.DeleteFunc(slices.Clone(last.history), func(old sample) bool { return now.at.Sub(old.at) > longestSpan })
	if !s.Partial {
		for _, log := range s.Logs {
			now.heads += log.Head
		}
		s.history = append(s.history, now)
	}
	s.at = now.at
	w.latest.Store(&s)
	return s
}

func summarize(status admin.Status, err error) snapshot {
	s := snapshot{Status: status, Partial: err != nil}
	for _, r := range status.Routes {
		s.Owners = append(s.Owners, ownerRow{Progress: r.Progress, Error: r.Error})
	}
	for _, c := range status.Consumers {
		s.Owners = append(s.Owners, ownerRow{Progress: c.Progress, Gaps: c.Gaps})
		s.GapSeconds = max(s.GapSeconds, c.GapSeconds)
	}
	for _, o := range s.Owners {
		s.Dead, s.Held, s.Gaps = s.Dead+o.Dead, s.Held+o.Held, s.Gaps+o.Gaps
		if o.Lag != nil && o.Lag.Seconds > s.Lag.Seconds {
			s.Lag = *o.Lag
		}
	}
	for _, p := range status.Problems(attentionAge) {
		s.Problems = append(s.Problems, problem{p.Text, problemPages[p.Kind]})
	}
	if err != nil && !slices.ContainsFunc(status.Logs, func(log admin.Log) bool { return log.Error != "" }) {
		s.Problems = append(s.Problems, problem{Text: err.Error()})
	}
	return s
}

// AppendRate is how fast the logs have grown in the last ten seconds, or -1 if that is not known yet.
func (s snapshot) AppendRate() float64 {
	first := slices.IndexFunc(s.history, func(old sample) bool { return time.Since(old.at) < 10*time.Second })
	if first < 0 || first == len(s.history)-1 {
		return -1
	}
	from, to := s.history[first], s.history[len(s.history)-1]
	return max(float64(to.heads-from.heads)/to.at.Sub(from.at).Seconds(), 0)
}
