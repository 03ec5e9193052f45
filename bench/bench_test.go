package main

import (
	"errors"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
)

// This checks that each benchmark runs and finds its messages. It judges no figure.
func TestEveryBenchmarkRuns(t *testing.T) {
	if _, err := testdb.Program("initdb"); err != nil {
		testdb.Missing(t, err.Error())
	}
	slog.SetLogLoggerLevel(slog.LevelError)
	for _, b := range benchmarks {
		t.Run(b.name, func(t *testing.T) {
			var out strings.Builder
			err := (&lab{ctx: t.Context(), divisor: 200, runs: 1, out: &out}).run(b)
			if errors.Is(err, testbroker.ErrNotInstalled) {
				testdb.Missing(t, err.Error())
			}
			require.NoError(t, err)
			require.NotEmpty(t, out.String())
		})
	}
}

func TestTheCheckerRefusesLossRepeatsAndDisorder(t *testing.T) {
	for _, versions := range [][]int{{1, 3}, {1, 1}, {2, 1}} {
		c := &checker{}
		for _, version := range versions {
			c.see(payload(4, version, 256))
		}
		require.ErrorContains(t, catch(func() { c.seen() }), "stream 4 went from version")
	}
}

func TestAMissedTargetIsCounted(t *testing.T) {
	l := &lab{out: &strings.Builder{}}
	l.report("met", "/s", atLeast(10), 100, 10)
	l.report("met", " ms", atMost(200), 200)
	require.Zero(t, l.missed)
	l.report("missed", "/s", atLeast(10), 99, 10)
	l.report("missed", " ms", atMost(0.25), 3, 10)
	require.Equal(t, 2, l.missed)
}
