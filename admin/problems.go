package admin

import (
	"fmt"
	"time"
)

// Problems says, a sentence each, what needs an operator: dead letters, a route
// or consumer that is stopped or failing, and lag, gaps or held messages older than limit.
func (s Status) Problems(limit time.Duration) []string {
	problems := []string{}
	add := func(is bool, format string, args ...any) {
		if is {
			problems = append(problems, fmt.Sprintf(format, args...))
		}
	}
	check := func(p Progress) {
		add(p.State == Stopped, "%s is stopped: no process runs it", p.Owner)
		add(p.Lag != nil && p.Lag.Seconds > limit.Seconds(), "%s is more than %s behind", p.Owner, limit)
		add(p.Dead > 0, "%s has dead letters: %d", p.Owner, p.Dead)
		add(p.Dead == 0 && p.HeldSeconds > limit.Seconds(), "%s has held messages for more than %s", p.Owner, limit)
	}
	for _, log := range s.Logs {
		add(log.Error != "", "%s", log.Error)
		add(log.Head > 0 && len(s.Routes) == 0, "database %s has messages, and no route has ever run", log.Database)
	}
	for _, r := range s.Routes {
		check(r.Progress)
		add(r.Error != "", "%s cannot deliver: %s", r.Owner, r.Error)
		add(!r.LostCommitsAt.IsZero(), "%s found at %s that the database had lost commits", r.Owner, r.LostCommitsAt.Format(time.RFC3339))
	}
	for _, c := range s.Consumers {
		check(c.Progress)
		add(c.RebuildError != "", "%s cannot finish its rebuild: %s", c.Owner, c.RebuildError)
		add(c.NeedsRebuild != "", "%s needs a rebuild: %s", c.Owner, c.NeedsRebuild)
		add(c.GapSeconds > limit.Seconds(), "%s has had a gap for more than %s", c.Owner, limit)
	}
	return problems
}
