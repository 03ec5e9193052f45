package contracttest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/bind"
	"github.com/postrider/postrider/outbox"
)

// A format is what stays the same about an event from run to run. It maps each
// part, such as `field "at"`, to the forms that it takes.
type format map[string][]string

func (f format) add(part, form string) {
	if i, found := slices.BinarySearch(f[part], form); !found {
		f[part] = slices.Insert(f[part], i, form)
	}
}

// changesTo says in words how g differs from f.
func (f format) changesTo(g format) (changes []string) {
	parts := slices.AppendSeq(slices.Collect(maps.Keys(f)), maps.Keys(g))
	slices.Sort(parts)
	for _, part := range slices.Compact(parts) {
		switch was, now := strings.Join(f[part], " or "), strings.Join(g[part], " or "); {
		case was == now:
		case now == "":
			changes = append(changes, fmt.Sprintf("%s (%s) is gone", part, was))
		case was == "":
			changes = append(changes, fmt.Sprintf("%s (%s) is new", part, now))
		default:
			changes = append(changes, fmt.Sprintf("%s was %s, and is now %s", part, was, now))
		}
	}
	return changes
}

func (f format) addSchema(schema bind.Schema) {
	for _, message := range schema {
		for _, field := range message.Fields {
			f.add(fmt.Sprintf("field %d of %s", field.Number, message.Name), strings.TrimSpace(field.FullType()+" "+field.Message))
		}
	}
}

func (f format) addJSON(payload []byte) {
	decoder := json.NewDecoder(bytes.NewReader(payload))
	decoder.UseNumber()
	var value any
	if decoder.Decode(&value) == nil {
		f.addValue("", "", value)
	}
}

func (f format) addValue(path, name string, value any) {
	form := "null"
	switch v := value.(type) {
	case map[string]any:
		form = "an object"
		for key, member := range v {
			step := key
			if keyForm := stringForm("", key); keyForm != plainString { // a map whose keys are ids or times
				step = "<" + keyForm + ">"
			}
			f.addValue(strings.TrimPrefix(path+"."+step, "."), key, member)
		}
	case []any:
		form = "an array"
		for _, element := range v {
			f.addValue(path+"[]", name, element)
		}
	case string:
		form = stringForm(name, v)
	case json.Number:
		form = numberForm(name, string(v))
	case bool:
		form = "a boolean"
	}
	if path == "" {
		f.add("the payload", form)
	} else {
		f.add(fmt.Sprintf("field %q", path), form)
	}
}

const plainString = "a string"

var (
	uuidPattern = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)
	// A ULID, an xid, a hash: random, but of one length.
	tokenPattern  = regexp.MustCompile(`^[\w-]{16,}$`)
	digitsPattern = regexp.MustCompile(`^-?\d+$`)
	timeName      = regexp.MustCompile(`(?i)time|date|stamp|expir|deadline|[^e]ed$|(^|_)(at|on|ts|due|when|since|until)$|(?-i:[a-z](At|On)$)`)
	// otherTime matches text made of nothing but the pieces of a date or a time.
	otherTime = regexp.MustCompile(`^(\d+|[-+/:., TZ]|[A-Z][a-z]{2,8}|[A-Z]{2,5}|m=)*$`)
	timeCore  = regexp.MustCompile(`\d:\d\d|\d{4}([-/.]\d\d?){2}|(\d\d?[-/.]){2}\d{4}`)
	// timeMasks, in order, remove what varies with the moment and the machine.
	timeMasks = []struct {
		pattern *regexp.Regexp
		with    string
	}{
		{regexp.MustCompile(` m=.*`), ""},
		{regexp.MustCompile(`(:\d\d)[.,]\d+`), "$1"},
		{regexp.MustCompile(`(:\d\d ?)(Z|[-+]\d\d:?\d\d)`), "${1}zone"},
		{regexp.MustCompile(`[A-Z][a-z]+|[A-Z]{2,}| [-+]\d+$`), " name"},
		{regexp.MustCompile(`\d{4}`), "yyyy"},
		{regexp.MustCompile(`\d+`), "nn"},
		{regexp.MustCompile(` +`), " "},
	}
)

func stringForm(name, text string) string {
	if _, err := time.Parse(time.RFC3339, text); err == nil {
		return "an RFC 3339 time"
	}
	isID := bind.IsIDName(name)
	switch {
	case isID && outbox.IsPlaceholderID(text):
		return "a placeholder id"
	case uuidPattern.MatchString(text):
		return "a UUID"
	case digitsPattern.MatchString(text):
		return numberForm(name, text) + " in a string"
	case timeCore.MatchString(text) && otherTime.MatchString(text):
		for _, mask := range timeMasks {
			text = mask.pattern.ReplaceAllString(text, mask.with)
		}
		return fmt.Sprintf("a time like %q", strings.TrimSpace(text))
	case isID && tokenPattern.MatchString(text):
		return fmt.Sprintf("an id of %d characters", len(text))
	}
	return plainString
}

// unixUnits gives the unit of a time since 1970 by its digits, from 2001 to 2286.
var unixUnits = map[int]string{10: "seconds", 13: "milliseconds", 16: "microseconds", 19: "nanoseconds"}

// numberForm does not tell 2 from 2.5, since one float can be either.
func numberForm(name, text string) string {
	whole, _, _ := strings.Cut(text, ".")
	switch unit := unixUnits[len(whole)]; {
	case bind.IsIDName(name) && outbox.IsPlaceholderID(text):
		return "a placeholder id"
	case unit != "" && timeName.MatchString(name) && !bind.IsIDName(name):
		return "a time in Unix " + unit
	}
	return "a number"
}
