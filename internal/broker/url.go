// Package broker holds what the transports share: their URLs, connections that
// can always be abandoned, a source's sessions, and the limits of a batch.
package broker

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A URL is scheme://user:password@host:port,host:port/path?name=value. Its
// methods read parameters, and [URL.Err] then reports all that was wrong. No
// error repeats a value, which might be part of a password.
type URL struct {
	Scheme string
	User   *url.Userinfo
	Hosts  []string // each with a port
	Path   string   // without the first "/"

	query url.Values
	known []string
	errs  []error
}

// ParseURL parses a URL whose scheme is a key of defaultPorts.
func ParseURL(text string, defaultPorts map[string]string) (*URL, error) {
	scheme, rest, _ := strings.Cut(strings.TrimSpace(text), "://")
	u := &URL{Scheme: strings.ToLower(scheme)}
	if defaultPorts[u.Scheme] == "" {
		return nil, fmt.Errorf("the URL must start with %s://", strings.Join(slices.Sorted(maps.Keys(defaultPorts)), ":// or "))
	}
	end := strings.IndexAny(rest+"/", "/?#")
	start := strings.LastIndexByte(rest[:end], '@') + 1
	// net/url takes one host, so it gets a stand-in for the list.
	parsed, err := url.Parse("//" + rest[:start] + "host" + rest[end:])
	if err == nil {
		u.query, err = url.ParseQuery(parsed.RawQuery)
	}
	if err != nil || strings.ContainsAny(rest[end:], "@#") {
		return nil, errors.New("the URL is malformed; percent-encode any of % / ? # @ ; and space in its password and parameters")
	}
	u.User, u.Path = parsed.User, strings.TrimPrefix(parsed.Path, "/")
	for host := range strings.SplitSeq(rest[start:end], ",") {
		parsed, err := url.Parse("//" + strings.TrimSpace(host))
		if err != nil || parsed.Hostname() == "" || strings.ContainsAny(parsed.Hostname(), "[]") {
			return nil, errors.New("the URL needs a host, or several with commas between, each as HOST or HOST:PORT")
		}
		port := parsed.Port()
		if port == "" {
			port = defaultPorts[u.Scheme]
		}
		if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
			return nil, errors.New("the URL's port must be from 1 to 65535")
		}
		u.Hosts = append(u.Hosts, net.JoinHostPort(parsed.Hostname(), port))
	}
	return u, nil
}

// Refuse records a fault of the URL.
func (u *URL) Refuse(format string, args ...any) {
	u.errs = append(u.errs, fmt.Errorf(format, args...))
}

// Text returns a parameter, or "" if it is absent.
func (u *URL) Text(name string) string {
	u.known = append(u.known, name)
	if values := u.query[name]; len(values) > 1 || slices.Contains(values, "") {
		u.Refuse("the URL parameter %s needs exactly one value", name)
	}
	return u.query.Get(name)
}

// Choice returns a parameter in lower case. The first choice is the default.
func (u *URL) Choice(name string, choices ...string) string {
	value := strings.ToLower(u.Text(name))
	if value == "" {
		return choices[0]
	}
	if !slices.Contains(choices, value) {
		u.Refuse("the URL parameter %s must be one of: %s", name, strings.TrimPrefix(strings.Join(choices, ", "), ", "))
	}
	return value
}

// Bool returns a parameter that is true or false.
func (u *URL) Bool(name string, standard bool) bool {
	return u.Choice(name, strconv.FormatBool(standard), strconv.FormatBool(!standard)) == "true"
}

// Int returns a parameter that is a number from least to most.
func (u *URL) Int(name string, standard, least, most int) int {
	text := u.Text(name)
	if text == "" {
		return standard
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		u.Refuse("the URL parameter %s must be a whole number from %d to %d", name, least, most)
	}
	return n
}

// Duration returns a parameter that is a second or longer, or 0 if it is absent.
func (u *URL) Duration(name string) time.Duration {
	text := u.Text(name)
	d, _ := time.ParseDuration(text)
	if text != "" && d < time.Second {
		u.Refuse("the URL parameter %s must be a duration of 1s or more, such as 168h", name)
	}
	return d
}

// Err reports the bad parameters, and those that nothing has asked for.
func (u *URL) Err() error {
	for _, name := range slices.Sorted(maps.Keys(u.query)) {
		if !slices.Contains(u.known, name) {
			u.Refuse("unknown URL parameter %.40q; %s:// takes %s", name, u.Scheme, strings.Join(u.known, ", "))
		}
	}
	return errors.Join(u.errs...)
}
