package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

var (
	userInfo        = regexp.MustCompile(`://\S*@`)
	secretParameter = regexp.MustCompile(`(?i)((?:password|secret|token)=)[^&\s"]+`)
)

// Redact hides the credentials of any URL in text.
func Redact(text string) string {
	return secretParameter.ReplaceAllString(userInfo.ReplaceAllString(text, "://***@"), "${1}***")
}

// Text spells out whatever a terminal would obey rather than show: control
// characters, line breaks, direction marks and bytes that are not UTF-8.
func Text(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if char := text[:size]; unicode.IsGraphic(r) && utf8.ValidString(char) {
			out.WriteString(char)
		} else {
			out.WriteString(strings.Trim(strconv.Quote(char), `"`))
		}
		text = text[size:]
	}
	return out.String()
}

// Lines is [Text] that keeps line breaks and tabs. It indents each further
// line, so that none can pass for the program's own.
func Lines(text string) string {
	lines := strings.Split(strings.ReplaceAll(text, "\t", "    "), "\n")
	for i, line := range lines {
		lines[i] = Text(line)
	}
	return strings.Join(lines, "\n  ")
}

// A Table aligns rows for people. Its cells pass through [Text].
type Table struct{ w *tabwriter.Writer }

// NewTable starts a table, with a row of headings if any are given.
func NewTable(w io.Writer, headings ...any) Table {
	t := Table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)}
	if len(headings) > 0 {
		t.Row(headings...)
	}
	return t
}

// Row adds a row. An empty cell shows as "-".
func (t Table) Row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		if texts[i] = Text(fmt.Sprint(cell)); texts[i] == "" {
			texts[i] = "-"
		}
	}
	fmt.Fprintln(t.w, strings.Join(texts, "\t"))
}

// Flush writes the table.
func (t Table) Flush() error { return t.w.Flush() }

// PrintJSON writes value as one line of JSON.
func PrintJSON(w io.Writer, value any) error { return json.NewEncoder(jsonEscaper{w}).Encode(value) }

// jsonEscaper escapes the characters that JSON allows in a string and that a
// terminal obeys. Each write must be whole JSON.
type jsonEscaper struct{ w io.Writer }

func (e jsonEscaper) Write(text []byte) (int, error) {
	out := make([]byte, 0, len(text))
	for _, r := range string(text) {
		if r == '\n' || unicode.IsGraphic(r) {
			out = utf8.AppendRune(out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, unit)
		}
	}
	_, err := e.w.Write(out)
	return len(text), err
}
