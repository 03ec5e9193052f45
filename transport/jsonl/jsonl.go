// Package jsonl is a sink that writes one JSON object a message, one to a line.
// It is what "postrider relay --to stdout" prints.
package jsonl

import (
	"context"
	"fmt"
	"io"

	"github.com/postrider/postrider/outbox"
)

// A Sink writes messages in order, and accepts them once they are flushed. It is
// safe for concurrent use: the lines of two batches never mix.
type Sink struct {
	writer io.Writer
	// turn is held for as long as a write lasts, which may be longer than its Publish.
	turn chan struct{}
	// torn is set when a failed write has left half a line.
	torn bool
}

// NewSink returns a sink on w. If w has a method Flush() error, as a
// bufio.Writer does, it is called after each batch.
func NewSink(w io.Writer) *Sink { return &Sink{writer: w, turn: make(chan struct{}, 1)} }

// KeepsOrder is true: a batch is accepted whole or not at all.
func (*Sink) KeepsOrder() bool { return true }

// Close does nothing. The writer stays the caller's.
func (*Sink) Close() error { return nil }

// Publish writes the batch. It returns when ctx ends, even if a full pipe blocks the write.
func (s *Sink) Publish(ctx context.Context, batch []outbox.Message) []error {
	room := 0
	for i := range batch {
		room += len(batch[i].Payload)*9/8 + 256 // a guess, since growing by steps would copy a batch five times
	}
	lines := make([]byte, 0, room)
	for _, m := range batch {
		line, err := m.MarshalJSON()
		if err != nil {
			return outbox.FailAll(len(batch), fmt.Errorf("jsonl: message %q: %w", m.ID, err))
		}
		lines = append(append(lines, line...), '\n')
	}
	if err := s.writeUntilDone(ctx, lines); err != nil {
		return outbox.FailAll(len(batch), outbox.Unavailable(fmt.Errorf("jsonl: %w", err), 0))
	}
	return nil
}

func (s *Sink) writeUntilDone(ctx context.Context, lines []byte) error {
	select {
	case s.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	written := make(chan error, 1)
	go func() {
		written <- s.write(lines)
		<-s.turn
	}()
	select {
	case err := <-written:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Sink) write(lines []byte) error {
	if s.torn {
		lines = append([]byte{'\n'}, lines...)
	}
	n, err := s.writer.Write(lines)
	if n > 0 {
		s.torn = lines[n-1] != '\n'
	}
	if buffered, ok := s.writer.(interface{ Flush() error }); ok && err == nil {
		return buffered.Flush()
	}
	return err
}
