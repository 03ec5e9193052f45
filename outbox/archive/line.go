package archive

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/postrider/postrider/internal/snapshot"
	"github.com/postrider/postrider/outbox"
)

const (
	// lineFormat is on every line, so that files can be cut and joined.
	lineFormat   = 1
	maxLineBytes = 128 << 20
)

// The kinds of line. An event has none.
const (
	kindSnapshot = "snapshot"
	kindPruned   = "pruned" // the stream's versions up to this one are gone
)

// lineHead is what a line has besides the fields of a message.
type lineHead struct {
	Format   int             `json:"format"`
	Kind     string          `json:"kind,omitempty"`
	Metadata json.RawMessage `json:"metadata,omitempty"`
	ErasedTo int64           `json:"erased_version,omitempty"`
}

type line struct {
	lineHead
	m      outbox.Message
	number int64
	timed  bool // the line said when the event occurred
}

func (l *line) appendTo(out []byte) ([]byte, error) {
	l.Format = lineFormat
	head, err := json.Marshal(l.lineHead)
	if err != nil {
		return nil, err
	}
	message, err := l.m.MarshalJSON()
	if err != nil {
		return nil, err
	}
	out = append(append(out, head[:len(head)-1]...), ',')
	return append(append(out, message[1:]...), '\n'), nil
}

// parseLine holds a line to the rules and limits of an append to store.
func parseLine(store *outbox.Store, text []byte) (l line, err error) {
	switch {
	case !utf8.Valid(text): // the JSON decoder would replace the bytes in silence
		return l, errors.New("it is not UTF-8")
	case bytes.Contains(text, []byte("}\r{")):
		return l, errors.New("its objects are separated by CR alone; save the file with LF or CRLF line ends")
	case text[0] != '{':
		return l, errors.New("it is not a JSON object; the file must have one object on each line")
	}
	if err := json.Unmarshal(text, &l.lineHead); err != nil {
		return l, cmp.Or(badField(err), fmt.Errorf("it is not one whole JSON object: %w", err))
	}
	if l.Format != 0 && l.Format != lineFormat {
		return l, fmt.Errorf("it is in format %d, and this build reads format %d", l.Format, lineFormat)
	}
	m := &l.m
	if err := m.UnmarshalJSON(text); errors.As(err, new(*time.ParseError)) {
		return l, fmt.Errorf(`"occurred_at" must be an RFC 3339 time, such as 2020-01-02T03:04:05Z: %w`, err)
	} else if err != nil {
		return l, cmp.Or(badField(err), err)
	}
	l.timed = !m.OccurredAt.IsZero()
	switch l.Kind {
	case "":
		return l, normalize(store, m)
	case kindSnapshot:
		metadata, err := snapshot.Parse(l.Metadata)
		if err != nil {
			return l, err
		}
		var compact bytes.Buffer
		_ = json.Compact(&compact, l.Metadata) // it has just been parsed
		l.Metadata, m.Version = compact.Bytes(), metadata.Version
		m.OccurredAt = cmp.Or(m.OccurredAt, time.Now())
	case kindPruned:
		if m.Type = kindPruned; m.Version < 1 || m.Version > 1<<53 || l.ErasedTo < 0 {
			return l, errors.New("its version is out of range")
		}
	default:
		return l, fmt.Errorf("the kind %.40q is unknown", l.Kind)
	}
	m.ID = l.Kind
	return l, m.Validate()
}

// badField restates an error about a field's value without Go's types. It is nil for any other.
func badField(err error) error {
	if bad, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%.80q cannot be this JSON %.40s", bad.Field, bad.Value)
	}
	return nil
}

// normalize checks an event, and fills in its defaults as reading it back would.
func normalize(store *outbox.Store, m *outbox.Message) error {
	if err := m.Validate(); err != nil {
		return err
	}
	if m.Defect != "" || !m.HasStream() && m.Stream.Type != "" {
		return errors.New("the envelope has a defect, or a stream type with no stream id and version")
	}
	checked, err := store.NewMessage(m.Stream, outbox.Raw{ID: m.ID, Type: m.Type, Payload: m.Payload, Headers: m.Headers, OccurredAt: m.OccurredAt})
	m.OccurredAt = checked.OccurredAt
	fillDefaults(m)
	return err
}

func fillDefaults(m *outbox.Message) {
	m.Topic, m.ContentType = cmp.Or(m.Topic, m.Stream.Type, m.Type), cmp.Or(m.ContentType, outbox.ContentTypeJSON)
}

func readLines(store *outbox.Store, r io.Reader, each func([]line) error) error {
	scanner := bufio.NewScanner(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
	scanner.Buffer(nil, maxLineBytes)
	var batch []line
	var bad error
	number, size := int64(1), 0
	for ; scanner.Scan(); number++ {
		text := bytes.Trim(scanner.Bytes(), " \t\r\uFEFF") // joined files have a BOM each
		if len(text) == 0 {
			continue
		}
		var l line
		if l, bad = parseLine(store, text); bad != nil {
			break
		}
		l.number = number
		if batch, size = append(batch, l), size+len(text); len(batch) == outbox.DefaultBatchSize || size >= outbox.DefaultBatchBytes {
			if err := each(batch); err != nil {
				return err
			}
			batch, size = batch[:0], 0
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		bad = fmt.Errorf("it is longer than %d bytes", maxLineBytes)
	} else if scanner.Err() != nil {
		bad = scanner.Err()
	}
	// The lines before a bad one may hold an earlier fault.
	if err := each(batch); err != nil || bad == nil {
		return err
	}
	return &LineError{number, bad}
}
