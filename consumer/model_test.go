package consumer_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// The seed is fixed and the count is low, unless -rapid.seed and -rapid.checks say otherwise.
func init() {
	_ = errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "25"), flag.Set("rapid.steps", "15"), flag.Set("rapid.nofailfile", "true"))
}

// A streamModel is what the gate promises for one stream, with no batches and no database.
type streamModel struct {
	id      string
	history []outbox.Message
	waiting map[int]bool // by version
	version int
	text    string
}

// settle applies what is in turn, and returns the reason for which it stopped.
func (s *streamModel) settle(broken map[string]bool) string {
	for ; s.waiting[s.version+1]; s.version++ {
		switch m := s.history[s.version]; {
		case broken[m.ID]:
			return "dead"
		case m.Type == "page.typed":
			s.text += fmt.Sprint(m.Version)
		}
		delete(s.waiting, s.version+1)
	}
	if len(s.waiting) > 0 {
		return "gap"
	}
	return ""
}

func TestTheGateAgreesWithItsModel(t *testing.T) {
	onEach(t, func(f *fixture) {
		var broken map[string]bool
		c := f.consumer(consumer.Config{MaxAttempts: 1}, consumer.Ignore("page.renamed"),
			pagesTable().Project(func(p *page, m outbox.Message, e typed) error {
				if _ = addText(p, m, e); broken[m.ID] && m.Version%2 == 0 {
					return errors.New("broken fold")
				}
				return nil
			}),
			consumer.Handle(func(ctx context.Context, tx *consumer.Tx, m outbox.Message, e typed) error {
				if err := writeJournal(ctx, tx, m, e); err != nil || !broken[m.ID] {
					return err
				}
				return errors.New("broken handler")
			}))
		rapid.Check(f.T, func(t *rapid.T) {
			f.exec(`DELETE FROM pages; DELETE FROM journal; DELETE FROM postrider.held; DELETE FROM postrider.gaps;
				DELETE FROM postrider.applied; DELETE FROM postrider.inbox`)
			broken = map[string]bool{}
			streams := []*streamModel{{id: "a"}, {id: "b"}}
			for _, s := range streams {
				s.waiting = map[int]bool{}
				for i, kind := range rapid.SliceOfN(rapid.SampledFrom([]string{"good", "good", "broken", "ignored"}), 3, 7).Draw(t, s.id) {
					m := msg(s.id, int64(i+1), fmt.Sprint(i+1))
					if broken[m.ID] = kind == "broken"; kind == "ignored" {
						m = at(s.id, m.Version, renamed{})
					}
					s.history = append(s.history, m)
				}
			}
			deliver := func(t *rapid.T) {
				batch := rapid.SliceOfN(rapid.IntRange(0, 13), 1, 8).Draw(t, "batch")
				var messages []outbox.Message
				for _, n := range batch {
					s := streams[n%2]
					m := s.history[n/2%len(s.history)]
					if messages = append(messages, m); int(m.Version) > s.version {
						s.waiting[int(m.Version)] = true
					}
				}
				require.Nil(t, c.Publish(f.Context(), messages))
			}
			stoppedBy := func(t *rapid.T, reason string) *streamModel {
				s := streams[rapid.IntRange(0, 1).Draw(t, "stream")]
				if s.settle(broken) != reason {
					t.Skip()
				}
				return s
			}
			t.Repeat(map[string]func(*rapid.T){
				"deliver":      deliver,
				"deliver more": deliver,
				"retry": func(t *rapid.T) {
					s := stoppedBy(t, "dead")
					id := s.history[s.version].ID
					broken[id] = rapid.Bool().Draw(t, "still broken")
					f.retry(id)
					require.NoError(t, c.Drain(f.Context()))
				},
				"discard": func(t *rapid.T) {
					s := stoppedBy(t, "dead")
					f.discard(s.history[s.version].ID)
					s.version++
					delete(s.waiting, s.version)
					require.NoError(t, c.Drain(f.Context()))
				},
				"skip the gap": func(t *rapid.T) {
					s := stoppedBy(t, "gap")
					f.exec(`UPDATE postrider.gaps SET skip = 'lost', next_try = 0 WHERE lane = $1`, pageStream(s.id).String())
					s.version = slices.Min(slices.Collect(maps.Keys(s.waiting))) - 1
					require.NoError(t, c.Drain(f.Context()))
				},
				"expire the inbox": func(*rapid.T) { f.exec(`DELETE FROM postrider.inbox`) },
				"": func(t *rapid.T) {
					var pages, journal, waiting, gaps []string
					for _, s := range streams {
						reason := s.settle(broken)
						if s.text != "" {
							pages = append(pages, s.id+"="+s.text)
						}
						for _, digit := range s.text {
							journal = append(journal, s.id+string(digit))
						}
						for i, version := range slices.Sorted(maps.Keys(s.waiting)) {
							if waiting = append(waiting, fmt.Sprint(s.id, version)); i == 0 && reason == "gap" {
								gaps = append(gaps, fmt.Sprint(pageStream(s.id), "..", version-1))
							} else if i == 0 {
								waiting[len(waiting)-1] += " dead"
							}
						}
					}
					require.Equal(t, strings.Join(pages, ", "), f.pages())
					require.Equal(t, strings.Join(journal, ", "), f.journal())
					require.Equal(t, strings.Join(gaps, ", "), f.gaps())
					require.Equal(t, strings.Join(waiting, ", "),
						f.rows(`SELECT id || CASE reason WHEN 'dead' THEN ' dead' ELSE '' END FROM postrider.held ORDER BY lane, version`))
				},
			})
		})
	})
}
