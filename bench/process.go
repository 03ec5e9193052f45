package main

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/postrider/postrider/outbox"
)

func (l *lab) buildPostrider() string {
	path := filepath.Join(l.tempDir(), "postrider")
	output, err := exec.CommandContext(l.ctx, "go", "build", "-o", path, "github.com/postrider/postrider/cmd/postrider").CombinedOutput()
	if err != nil {
		must(fmt.Errorf("build postrider: %w: %s", err, output))
	}
	return path
}

var peakResident = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

// relayProcess runs "postrider relay" to its standard output, and returns its
// rate and, on Linux, its peak resident megabytes.
func (l *lab) relayProcess(postrider string, store *outbox.Store, events int) (perSecond, megabytes float64) {
	command := exec.CommandContext(l.ctx, postrider, "relay", "--db", l.urls[store], "--to", "stdout", "--name", l.name("route"), "--drain")
	lines := bufio.NewScanner(get(command.StdoutPipe()))
	c := &checker{}
	perSecond = rate(func() int {
		must(command.Start())
		for lines.Scan() {
			_, quoted, _ := bytes.Cut(lines.Bytes(), []byte(`"payload":"`))
			c.see(bytes.ReplaceAll(quoted[:60], []byte(`\`), nil))
			if c.seen()%1000 == 1 {
				// The figure that wait4 gives would include this process's own memory.
				status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", command.Process.Pid))
				if match := peakResident.FindSubmatch(status); match != nil {
					megabytes = get(strconv.ParseFloat(string(match[1]), 64)) / 1000
				}
			}
		}
		must(command.Wait())
		return events
	})
	expect("lines printed", c.seen(), events)
	return perSecond, megabytes
}

func benchBacklog(l *lab) {
	postrider := l.buildPostrider()
	small, large := l.usual(200_000), l.usual(2_000_000)
	smallStore, store := l.backlog(outbox.Postgres, small), l.backlog(outbox.Postgres, large)
	l.report("Relay, backlog ×10 [the small backlog]", "/s", atLeast(0.8), l.medians(
		func() float64 { return l.drainChecked(store, &checker{}, large.events) },
		func() float64 { return l.drainChecked(smallStore, &checker{}, small.events) })...)

	perSecond, megabytes := l.relayProcess(postrider, store, large.events)
	l.report("postrider relay --to stdout, backlog ×10", "/s", target{}, perSecond)
	if megabytes > 0 {
		l.report("Its peak resident memory", " MB", atMost(100), megabytes)
	}
}
