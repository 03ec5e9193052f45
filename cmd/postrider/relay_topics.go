package main

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"github.com/postrider/postrider/outbox"
)

var (
	placeholder = regexp.MustCompile(`\{[^{}]*\}?|\}`)
	topicFields = map[string]func(outbox.Message) string{
		"{topic}":       func(m outbox.Message) string { return m.Topic },
		"{tenant}":      func(m outbox.Message) string { return m.Stream.Tenant },
		"{stream_type}": func(m outbox.Message) string { return m.Stream.Type },
		"{type}":        func(m outbox.Message) string { return m.Type },
	}
)

// topicMapping compiles rules of the form FROM=TO. A topic with no rule keeps its name.
func topicMapping(rules []string) (func(outbox.Message) string, error) {
	if len(rules) == 0 {
		return nil, nil
	}
	// Each template is its literal text, with a field after every piece but the last.
	type template struct {
		pieces []string
		fields []func(outbox.Message) string
	}
	templates := map[string]*template{}
	for _, rule := range rules {
		from, to, _ := strings.Cut(rule, "=")
		if from, to = strings.TrimSpace(from), strings.TrimSpace(to); from == "" || to == "" || from != "*" && strings.Contains(from, "*") {
			return nil, fmt.Errorf("%q is not of the form FROM=TO, where FROM is a topic or * alone", rule)
		}
		if templates[from] != nil {
			return nil, fmt.Errorf("there are two rules for %q", from)
		}
		t := &template{pieces: placeholder.Split(to, -1)}
		for _, name := range placeholder.FindAllString(to, -1) {
			if topicFields[name] == nil {
				return nil, fmt.Errorf("%s in %q is not {topic}, {tenant}, {stream_type} or {type}", name, rule)
			}
			t.fields = append(t.fields, topicFields[name])
		}
		templates[from] = t
	}
	return func(m outbox.Message) string {
		t := cmp.Or(templates[m.Topic], templates["*"])
		if t == nil {
			return m.Topic
		}
		topic := t.pieces[0]
		for i, field := range t.fields {
			topic += field(m) + t.pieces[i+1]
		}
		return topic
	}, nil
}
