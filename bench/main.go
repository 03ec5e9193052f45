// Command bench measures Postrider on its defaults beside Watermill, on servers
// that it starts itself. No rate is reported until every message is known to
// have arrived, in order.
//
//	go run ./bench [-quick] [-check] [NAME…]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime/pprof"
	"slices"
)

type benchmark struct {
	name, about string
	run         func(*lab)
}

var benchmarks = []benchmark{
	{"append", "business transactions with one append, from 16 writers", benchAppend},
	{"relay", "a backlog to a sink that only checks it", benchRelay},
	{"nats", "a backlog to JetStream, and back", benchNATS},
	{"kafka", "a backlog to the Kafka protocol, and back", benchKafka},
	{"rabbitmq", "a backlog to a quorum queue, and back", benchRabbitMQ},
	{"transports", "a backlog to SQL topics, Redis, a webhook and stdout, at two sizes", benchTransports},
	{"project", "a backlog into a projection, with inbox and version check", benchProject},
	{"latency", "from a write to the sink, at 40 a second", benchLatency},
	{"streams", "the relay, with a stream for each message", benchStreams},
	{"payload", "the relay, with 16 KB payloads", benchPayload},
	{"hot", "the relay and a projection, with one stream", benchHot},
	{"backlog", "the relay process, with ten times the backlog", benchBacklog},
	{"rebuild", "a rebuild beside the live projection", benchRebuild},
	{"snapshot", "loading a short and a long aggregate", benchSnapshot},
	{"idle", "a relay, a consumer and a SQL-topic source with nothing to do", benchIdle},
	{"helpdesk", "from a ticket command to its report row", benchHelpdesk},
	{"trouble", "poison, held messages, gaps, holes and rebuilds, at two sizes", benchTrouble},
	{"handlers", "effects and transactional handlers, at two sizes", benchHandlers},
	{"history", "append, fetch, export, import, backfill, prune and erase, at two sizes", benchHistory},
	{"reports", "the help desk's reporting API, at two sizes", benchReports},
	{"contract", "contract tests on SQLite, with their delivery matrix", benchContract},
	{"operator", "the console's pages and postrider's commands, on a long log with much held", benchOperator},
}

func main() {
	quick := flag.Bool("quick", false, "use small inputs, so that any one benchmark ends within a minute")
	smoke := flag.Bool("smoke", false, "use tiny inputs, only to see that the benchmarks work")
	check := flag.Bool("check", false, "exit with status 3 if a target is missed")
	profile := flag.String("cpuprofile", "", "write a CPU profile of this process to a `file`")
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "Usage: go run ./bench [-quick] [-check] [NAME…]")
		flag.PrintDefaults()
		for _, b := range benchmarks {
			fmt.Fprintf(os.Stderr, "  %-12s%s\n", b.name, b.about)
		}
	}
	flag.Parse()
	slog.SetLogLoggerLevel(slog.LevelError)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	l := &lab{ctx: ctx, divisor: 1, runs: 3, out: os.Stdout}
	if *quick {
		l.divisor = 5
	} else if *smoke {
		l.divisor, l.runs = 200, 1
	}
	err := catch(func() {
		if *profile != "" {
			must(pprof.StartCPUProfile(get(os.Create(*profile))))
			defer pprof.StopCPUProfile()
		}
		must(l.runNamed(flag.Args()))
	})
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
	if *check && l.missed > 0 {
		fmt.Fprintln(os.Stderr, "bench: targets missed:", l.missed)
		os.Exit(3)
	}
}

func (l *lab) runNamed(names []string) error {
	for _, name := range names {
		if !slices.ContainsFunc(benchmarks, func(b benchmark) bool { return b.name == name }) {
			return fmt.Errorf("there is no benchmark %q; -h lists them", name)
		}
	}
	l.printHeading()
	var failures []error
	for _, b := range benchmarks {
		if (len(names) == 0 || slices.Contains(names, b.name)) && l.ctx.Err() == nil {
			if err := l.run(b); err != nil {
				failures = append(failures, fmt.Errorf("%s: %w", b.name, err))
			}
		}
	}
	return errors.Join(failures...)
}
