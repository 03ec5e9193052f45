package admin

import (
	"fmt"
	"time"
)

// A Problem is something that needs an operator.
type Problem struct {
	Kind ProblemKind `json:"kind"`
	// Text is one sentence. It may quote an error, and so users' data.
	Text string `json:"text"`
}

// ProblemKind says where to look.
type ProblemKind string

// The kinds of problem.
const (
	DatabaseProblem ProblemKind = "database" // it cannot be read, or has lost commits
	DeliveryProblem ProblemKind = "delivery" // a route or consumer is stopped, failing or behind
	HeldProblem     ProblemKind = "held"
	GapProblem      ProblemKind = "gap"
	RebuildProblem  ProblemKind = "rebuild"
)

// Problems lists dead letters, routes and consumers that are stopped or failing,
// and lag, gaps or held messages older than limit.
func (s Status) Problems(limit time.Duration) []Problem {
	problems := []Problem{}
	add := func(is bool, kind ProblemKind, format string, args ...any) {
		if is {
			problems = append(problems, Problem{kind, fmt.Sprintf(format, args...)})
		}
	}
	check := func(p Progress) {
		add(p.State == Stopped, DeliveryProblem, "%s is stopped: no process runs it", p.Owner)
		add(p.Lag != nil && p.Lag.Seconds > limit.Seconds(), DeliveryProblem, "%s is more than %s behind", p.Owner, limit)
		add(p.Dead > 0, HeldProblem, "%s has dead letters: %d", p.Owner, p.Dead)
		add(p.Dead == 0 && p.HeldSeconds > limit.Seconds(), HeldProblem, "%s has held messages for more than %s", p.Owner, limit)
	}
	for _, log := range s.Logs {
		add(log.Error != "", DatabaseProblem, "%s", log.Error)
		add(log.Head > 0 && len(s.Routes) == 0, DeliveryProblem, "database %s has messages, and no route has ever run", log.Database)
	}
	for _, r := range s.Routes {
		check(r.Progress)
		add(r.Error != "", DeliveryProblem, "%s cannot deliver: %s", r.Owner, r.Error)
		add(!r.LostCommitsAt.IsZero(), DatabaseProblem, "%s found at %s that the database had lost commits", r.Owner, r.LostCommitsAt.Format(time.RFC3339))
	}
	for _, c := range s.Consumers {
		check(c.Progress)
		add(c.RebuildError != "", RebuildProblem, "%s cannot finish its rebuild: %s", c.Owner, c.RebuildError)
		add(c.NeedsRebuild != "", RebuildProblem, "%s needs a rebuild: %s", c.Owner, c.NeedsRebuild)
		add(c.GapSeconds > limit.Seconds(), GapProblem, "%s has had a gap for more than %s", c.Owner, limit)
	}
	return problems
}
