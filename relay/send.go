package relay

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"time"

	"github.com/postrider/postrider/internal/held"
	"github.com/postrider/postrider/internal/telemetry"
	"github.com/postrider/postrider/outbox"
)

var (
	// errNotReached is the result of a message that follows a failed one of its stream.
	errNotReached = errors.New("an earlier message of the stream was not accepted")
	// errOutOfTime is the result of a message that a slow but working sink did not get to.
	errOutOfTime = errors.New("the sink ran out of time")
	errOverdue   = errors.New("the sink has not returned, long after its time was up")
)

// send offers messages to the sink once, keeping each stream in order. It returns
// nil if all were accepted, and otherwise a result for each.
func (t *term) send(messages []outbox.Message) []error {
	defer func(began time.Time) { t.sendTook = time.Since(began) }(time.Now())
	var results []error
	failed := map[string]bool{}
	for _, wave := range t.waves(messages) {
		batch := messages
		if len(failed) > 0 {
			wave = slices.DeleteFunc(wave, func(i int) bool {
				if failed[held.Lane(&messages[i])] {
					results[i] = errNotReached
				}
				return results[i] != nil
			})
		}
		if len(wave) < len(messages) || t.Topic != nil {
			batch = make([]outbox.Message, len(wave))
			for n, i := range wave {
				if batch[n] = messages[i]; t.Topic != nil {
					batch[n].Topic = cmp.Or(t.Topic(messages[i]), messages[i].Topic)
				}
			}
		}
		t.accepted += int64(len(batch))
		for n, err := range t.publish(batch) {
			lane := held.Lane(&batch[n])
			if failed[lane] {
				err = errNotReached
			}
			if err != nil {
				if results == nil {
					results = make([]error, len(messages))
				}
				results[wave[n]], failed[lane] = err, true
				t.accepted--
			}
		}
	}
	return results
}

// waves splits the indexes of messages into the calls that the sink needs: one
// if it keeps order itself, and otherwise as many as the longest stream has messages.
func (t *term) waves(messages []outbox.Message) [][]int {
	ordered, _ := t.Sink.(outbox.OrderedSink)
	// Streams that share a hash only take turns, and the garbage collector has no strings to scan.
	var depths map[uint64]int
	if ordered == nil || !ordered.KeepsOrder() {
		depths = make(map[uint64]int, len(messages))
	}
	seed := maphash.MakeSeed()
	waves := [][]int{make([]int, 0, len(messages))}
	for i := range messages {
		depth := 0
		if m := &messages[i]; depths != nil && m.HasStream() {
			stream := maphash.Comparable(seed, m.Stream)
			depth = depths[stream]
			depths[stream]++
		}
		if depth == len(waves) {
			waves = append(waves, nil)
		}
		waves[depth] = append(waves[depth], i)
	}
	return waves
}

func (t *term) publish(batch []outbox.Message) []error {
	if len(batch) == 0 {
		return nil
	}
	if err := t.working.Err(); err != nil {
		return outbox.FailAll(len(batch), err)
	}
	ctx, cancel := context.WithTimeout(t.working, t.config.PublishTimeout)
	defer cancel()
	measured := telemetry.Send(ctx, t.Name, batch)
	overdue := time.AfterFunc(2*t.config.PublishTimeout, func() { t.health.report(partSink, errOverdue) })
	results := t.Sink.Publish(ctx, batch)
	if !overdue.Stop() {
		t.health.report(partSink, nil)
	}
	measured(results)
	if len(results) != 0 && len(results) != len(batch) {
		return outbox.FailAll(len(batch), outbox.Unavailable(fmt.Errorf("the sink gave %d results for %d messages", len(results), len(batch)), 0))
	}
	if ctx.Err() != nil {
		progressed := slices.Contains(results, nil)
		for i, err := range results {
			switch {
			case err == nil || outbox.IsPermanent(err):
			case progressed:
				results[i] = errOutOfTime
			default:
				results[i] = outbox.Unavailable(fmt.Errorf("no answer within %s: %w", t.config.PublishTimeout, err), 0)
			}
		}
	}
	return results
}
