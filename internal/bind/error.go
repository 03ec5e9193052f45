package bind

import (
	"fmt"
	"strings"
)

// Error says how a payload breaks the rules. Its Error text, and so Path, Want
// and Got, never quote the payload, and are safe to log. Only Value and Cause
// do, and only [Error.Detail] prints them.
type Error struct {
	// Path is like "lines[2].sku", with "*" for a map's key, or "" for the whole payload.
	Path string
	// Want and Got are phrases such as "an integer (int64)" and "a string".
	Want, Got string
	// Value is the offending JSON, cut short.
	Value string
	// Cause is the refusal of a parser, or of a type that decodes itself.
	Cause error
}

func (e *Error) Error() string {
	where := "the payload"
	if e.Path != "" {
		where = fmt.Sprintf("field %q", e.Path)
	}
	return fmt.Sprintf("%s: expected %s, got %s", where, e.Want, e.Got)
}

// Detail is Error with the offending value. It is for tests, never for logs.
func (e *Error) Detail() string {
	text := e.Error()
	if e.Value != "" {
		text += ": " + e.Value
	}
	if e.Cause != nil {
		text += " (" + e.Cause.Error() + ")"
	}
	return text
}

func (e *Error) Unwrap() error { return e.Cause }

type faults []*Error

func (f faults) first() error {
	if len(f) == 0 {
		return nil
	}
	return f[0]
}

// under puts one more step in front of each path. Paths are built as a walk
// unwinds, so that a good payload pays nothing for them.
func (f faults) under(step string) {
	for _, e := range f {
		if e.Path != "" && !strings.HasPrefix(e.Path, "[") {
			e.Path = "." + e.Path
		}
		e.Path = step + e.Path
	}
}
