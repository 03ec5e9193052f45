package console

import (
	"crypto/sha256"
	"fmt"
	"html/template"
	"maps"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/postrider/postrider/admin"
)

func templateFuncs(readOnly bool) template.FuncMap {
	return template.FuncMap{
		"writable": func() bool { return !readOnly },
		"button":   newButton,
		"query":    query,
		"link":     func(page string, pairs ...any) string { return page + "?" + query(pairs...) },
		"linkWith": with,
		"asset":    assetLink,
		"list":     func(items ...any) []any { return items },
		"number":   humanize.Comma,
		"plural":   plural,
		"amount":   amount,
		"size":     func(b []byte) string { return humanize.IBytes(uint64(len(b))) },
		"seconds":  seconds,
		"relative": relative,
		"utc":      func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000 UTC") },
		"brief":    brief,
		"sentence": sentence,
		"explain":  func(reason admin.Reason) string { return explanations[reason] },
		"timeLeft": func(done, total int64, rate float64) string { return seconds(float64(max(total-done, 0)) / rate) },
	}
}

var explanations = map[admin.Reason]string{
	admin.ReasonDead:       "The consumer gave up on it",
	admin.ReasonRejected:   "The sink will never take it",
	admin.ReasonRetry:      "It failed, and will be tried again",
	admin.ReasonBehind:     "An earlier message of its stream is held",
	admin.ReasonGap:        "An earlier version has not arrived",
	admin.ReasonUnhandled:  "No running build knows its type",
	admin.ReasonNoBaseline: "Its stream began with no opening event",
	admin.ReasonQueued:     "Its effect has yet to start",
	admin.ReasonRunning:    "Its effect has started",
}

type button struct {
	action
	// Subject names the target to a person.
	Do, Target, Subject string
}

func newButton(do, target string, subject ...any) button {
	return button{actions[do], do, target, strings.TrimSpace(fmt.Sprintln(subject...))}
}

// query encodes keys and values in turn, and leaves out empty values.
func query(pairs ...any) string {
	values := url.Values{}
	for i := 0; i+1 < len(pairs); i += 2 {
		if value := fmt.Sprint(pairs[i+1]); value != "" {
			values.Set(fmt.Sprint(pairs[i]), value)
		}
	}
	return values.Encode()
}

// with links to the same page with one parameter changed.
func with(query url.Values, key string, value any) string {
	query = maps.Clone(query)
	query.Set(key, fmt.Sprint(value))
	return "?" + query.Encode()
}

func assetLink(name string) (string, error) {
	content, err := files.ReadFile("assets/" + name)
	return fmt.Sprintf("%s?%.4x", name, sha256.Sum256(content)), err
}

func plural(n int64, noun string) string {
	return humanize.Comma(n) + " " + english.PluralWord(int(n), noun, "")
}

func amount(value float64) string {
	if value < 100 {
		return strings.TrimSuffix(fmt.Sprintf("%.1f", value), ".0")
	}
	return humanize.Comma(int64(value))
}

func seconds(s float64) string {
	switch {
	case s == 0:
		return "0 s"
	case s < 1:
		return fmt.Sprintf("%.0f ms", s*1000)
	case s < 120:
		return fmt.Sprintf("%.0f s", s)
	case s < 2*3600:
		return fmt.Sprintf("%.0f min", s/60)
	case s < 48*3600:
		return fmt.Sprintf("%.0f h", s/3600)
	}
	return fmt.Sprintf("%.0f days", s/86400)
}

func relative(t time.Time) string {
	if s := time.Since(t).Seconds(); s >= 1 {
		return seconds(s) + " ago"
	} else if s <= -1 {
		return "in " + seconds(-s)
	}
	return "now"
}

// brief fits an error into a row. The message's page has all of it.
func brief(text string) string {
	first, _, _ := strings.Cut(text, "\n")
	if short := fmt.Sprintf("%.240s", first); short != text {
		return short + "…"
	}
	return text
}

func sentence(err error) string {
	first, size := utf8.DecodeRuneInString(err.Error())
	return string(unicode.ToUpper(first)) + err.Error()[size:] + "."
}

// spellOutInvisible writes control characters and direction marks as Go escapes,
// so that users' text can neither hide nor rearrange what is around it.
func spellOutInvisible(html string) []byte {
	out := make([]byte, 0, len(html))
	for _, r := range html {
		if r == '\n' || r == '\t' || !unicode.IsControl(r) && (r < utf8.RuneSelf || !unicode.Is(unicode.Cf, r)) {
			out = utf8.AppendRune(out, r)
		} else {
			out = append(out, strings.Trim(strconv.QuoteRune(r), "'")...)
		}
	}
	return out
}
