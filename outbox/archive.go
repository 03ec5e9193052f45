package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// An Archive is the history of streams, from which consumers repair gaps. A
// [Store] is one, and package archive reaches another service's over HTTP.
type Archive interface {
	// Fetch calls each with batches of the messages within spans, each span's in
	// version order. Versions that were never appended are no error. A span that
	// needs pruned versions yields nothing from there on: the other spans are
	// served, and then Fetch returns a [*PrunedError].
	Fetch(ctx context.Context, spans []Span, each func([]Message) error) error
	// Heads returns the next page of the selected streams that sort after the
	// given one, by [Stream.Compare]. An empty page is the end.
	Heads(ctx context.Context, selection Selection, after Stream) ([]Head, error)
}

// A Span is the versions From to To of a stream, both included. A To of 0 means
// the stream's end.
type Span struct {
	Stream
	From int64 `json:"from"`
	To   int64 `json:"to"`
}

// A Head tells how far a stream reaches, and what is left of it.
type Head struct {
	Stream
	// Version is the last version, appended at UpdatedAt.
	Version   int64     `json:"version"`
	UpdatedAt time.Time `json:"updated_at"`
	// Oldest is the first version still held: 1 unless the stream was pruned, and
	// Version + 1 if nothing is left.
	Oldest int64 `json:"oldest"`
	// Baseline is the last version held that is a baseline or erased, and so needs
	// nothing before it. It is 0 if there is none.
	Baseline int64 `json:"baseline,omitempty"`
	// Erased is the version up to which the stream is erased, or 0.
	Erased int64 `json:"erased,omitempty"`
}

// ErrPruned reports that retention has deleted history which is needed.
var ErrPruned = errors.New("history has been pruned")

// PrunedError is the [ErrPruned] of a Fetch. It has a head for each span refused,
// and is [Permanent].
type PrunedError struct{ Heads []Head }

func (e *PrunedError) Error() string {
	text := ErrPruned.Error()
	if len(e.Heads) > 0 {
		text += fmt.Sprintf(": stream %q has nothing before version %d", e.Heads[0].Stream, e.Heads[0].Oldest)
	}
	if len(e.Heads) > 1 {
		text += fmt.Sprintf(" (and %d more)", len(e.Heads)-1)
	}
	return text
}

func (e *PrunedError) Unwrap() error { return Permanent(ErrPruned) }
