package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/spf13/pflag"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/relay"
	"github.com/postrider/postrider/transport"
)

// A routeSpec is a route as an operator writes it.
type routeSpec struct {
	Name        string   `json:"name"`
	To          string   `json:"to"`
	Tenants     []string `json:"tenants"`
	StreamTypes []string `json:"stream-types"`
	Topics      []string `json:"topics"`
	StartAtEnd  bool     `json:"start-at-end"`
	CrossPruned bool     `json:"cross-pruned"`
}

// routeSettings is either one route, from flags of its own, or a list.
type routeSettings struct {
	one  routeSpec
	list []routeSpec
}

var errNoRoutes = errors.New("no destination: give --to, or routes in the --config file")

func (s *routeSettings) addFlags(flags *pflag.FlagSet) {
	flags.StringVar(&s.one.To, "to", "", "destination: stdout, or a postgres, kafka, nats, amqp, redis or http `URL`")
	flags.StringVar(&s.one.Name, "name", "", "`name` of the route and its cursor (default \"default\"); with routes, the only one to run")
	flags.StringSliceVar(&s.one.Tenants, "tenants", nil, "forward only these tenants' streams")
	flags.StringSliceVar(&s.one.StreamTypes, "stream-types", nil, "forward only streams of these types")
	flags.StringSliceVar(&s.one.Topics, "topics", nil, "rename topics, as FROM=TO or *=TO; TO may use {topic}, {tenant}, {stream_type} and {type}")
	flags.BoolVar(&s.one.StartAtEnd, "start-at-end", false, "if the route is new, pass over what is already committed")
	flags.BoolVar(&s.one.CrossPruned, "cross-pruned", false, "go on, rather than stop, where retention has deleted messages that the route has yet to send")
	cli.List(flags, &s.list, "routes", "several routes, each with the keys name, to, tenants, stream-types, topics, start-at-end and cross-pruned")
}

func (s *routeSettings) specs() ([]routeSpec, error) {
	one := s.one
	switch {
	case len(s.list) == 0 && one.To == "":
		return nil, errNoRoutes
	case len(s.list) == 0:
		one.Name = cmp.Or(one.Name, "default")
		return []routeSpec{one}, nil
	case one.To != "" || one.StartAtEnd || one.CrossPruned || one.Tenants != nil || one.StreamTypes != nil || len(one.Topics) > 0:
		return nil, errors.New("with routes, put to, tenants, stream-types, topics, start-at-end and cross-pruned inside each route")
	case one.Name == "":
		return s.list, nil
	}
	named := slices.DeleteFunc(slices.Clone(s.list), func(spec routeSpec) bool { return spec.Name != one.Name })
	if len(named) == 0 {
		return nil, fmt.Errorf("name: none of the routes is named %q", one.Name)
	}
	return named, nil
}

// open returns the routes with their sinks, which need no server to be up.
func (s *routeSettings) open() ([]relay.Route, error) {
	specs, err := s.specs()
	if err != nil {
		return nil, err
	}
	var routes []relay.Route
	for i, spec := range specs {
		route, err := spec.open()
		if err != nil {
			closeSinks(routes)
			return nil, fmt.Errorf("route %s: %w", cmp.Or(spec.Name, fmt.Sprint(i+1)), err)
		}
		routes = append(routes, route)
	}
	return routes, nil
}

func (spec routeSpec) open() (route relay.Route, err error) {
	route = relay.Route{Name: spec.Name, StartAtEnd: spec.StartAtEnd, CrossPruned: spec.CrossPruned}
	if spec.Name == "" {
		return route, errors.New("it has no name")
	}
	if route.Streams.Tenants, err = selected(spec.Tenants); err != nil {
		return route, fmt.Errorf("tenants: %w", err)
	}
	if route.Streams.StreamTypes, err = selected(spec.StreamTypes); err != nil {
		return route, fmt.Errorf("stream-types: %w", err)
	}
	if route.Topic, err = topicMapping(spec.Topics); err != nil {
		return route, fmt.Errorf("topics: %w", err)
	}
	url, err := expandVariables(spec.To)
	if err == nil {
		route.Sink, err = transport.OpenSink(url, slog.With("route", spec.Name))
	}
	if err != nil {
		return route, fmt.Errorf("to: %w", err)
	}
	return route, nil
}

// selected reads one list of a selection. Taken literally, " b", "*" and "${B}"
// would match nothing, and the cursor would pass over what they stand for.
func selected(written []string) (names []string, err error) {
	if written != nil && len(written) == 0 {
		return nil, errors.New("the list is empty; to forward all, leave it out or give *")
	}
	for _, name := range written {
		if name, err = expandVariables(name); err != nil {
			return nil, err
		}
		names = append(names, strings.TrimSpace(name))
	}
	if slices.Contains(names, archive.All) {
		return nil, nil
	}
	return names, nil
}

// closeSinks does not wait long for a broker that has gone silent.
func closeSinks(routes []relay.Route) {
	var closing sync.WaitGroup
	for _, route := range routes {
		closing.Go(func() { _ = route.Sink.(io.Closer).Close() })
	}
	closed := make(chan struct{})
	go func() {
		closing.Wait()
		close(closed)
	}()
	select {
	case <-closed:
	case <-time.After(time.Second):
	}
}

var variableReference = regexp.MustCompile(`\$\{\w+\}`)

// expandVariables replaces ${NAME}, so that a file of routes need hold no secret.
func expandVariables(text string) (expanded string, err error) {
	expanded = variableReference.ReplaceAllStringFunc(text, func(reference string) string {
		name := strings.Trim(reference, "${}")
		if os.Getenv(name) == "" {
			err = fmt.Errorf("the variable %s is not set", name)
		}
		return os.Getenv(name)
	})
	return expanded, err
}
