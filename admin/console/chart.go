package console

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
)

const (
	longestSpan = 10 * time.Minute
	// A line breaks where no page was open to take samples. A hidden tab takes one a minute.
	longestStep = 90 * time.Second
	mostLines   = 6
)

// A chart is drawn in a box of 1000 by 100, which the page stretches.
type chart struct {
	Title, Unit string
	Top, Middle float64
	Minutes     int
	Lines       []line
	Omitted     int
}

type line struct {
	Name, Path, Area string
	Latest           float64
	peak             float64
	points           []point
}

type point struct {
	at    time.Time
	value float64
}

// Charts returns the throughput and the lag of each route and consumer.
func (s snapshot) Charts() []chart {
	return []chart{
		s.chart("Throughput", "messages a second", func(o ownerRow) (float64, bool) { return o.Rate, true }),
		s.chart("Lag", "messages waiting", func(o ownerRow) (float64, bool) {
			if o.Lag == nil {
				return 0, false
			}
			return float64(o.Lag.Messages), true
		}),
	}
}

func (s snapshot) chart(title, unit string, measure func(ownerRow) (value float64, known bool)) chart {
	c := chart{Title: title, Unit: unit, Minutes: 1}
	lines, peak := map[[2]string]line{}, 0.0
	for _, sample := range s.history {
		c.Minutes = max(c.Minutes, int(math.Round(time.Since(sample.at).Minutes())))
		for _, o := range sample.owners {
			if value, known := measure(o); known {
				key := [2]string{o.Database, string(o.Owner)}
				l := lines[key]
				lines[key] = line{Name: string(o.Owner), Latest: value, peak: max(l.peak, value), points: append(l.points, point{sample.at, value})}
				peak = max(peak, value)
			}
		}
	}
	byName := func(x, y line) int { return cmp.Compare(x.Name, y.Name) }
	c.Lines = slices.SortedFunc(maps.Values(lines), func(x, y line) int { return cmp.Or(cmp.Compare(y.peak, x.peak), byName(x, y)) })
	c.Lines, c.Omitted = c.Lines[:min(len(lines), mostLines)], max(len(lines)-mostLines, 0)
	slices.SortFunc(c.Lines, byName) // so that each keeps its colour
	c.Top = roundUp(peak)
	c.Middle = c.Top / 2
	for i := range c.Lines {
		c.Lines[i].draw(s.history[len(s.history)-1].at, c)
	}
	return c
}

func (l *line) draw(end time.Time, c chart) {
	var path, area strings.Builder
	for i, p := range l.points {
		x, y := 1000*(1-end.Sub(p.at).Minutes()/float64(c.Minutes)), 100*(1-p.value/c.Top)
		if i == 0 || p.at.Sub(l.points[i-1].at) > longestStep {
			fmt.Fprintf(&path, "M%.0f %.1f", x, y)
			fmt.Fprintf(&area, "V100M%.0f 100", x)
		}
		fmt.Fprintf(&path, "L%.0f %.1f", x, y)
		fmt.Fprintf(&area, "L%.0f %.1f", x, y)
	}
	l.Path, l.Area = path.String(), "M0 100"+area.String()+"V100"
}

// roundUp returns a round number of at least 10 that leaves room above value.
func roundUp(value float64) float64 {
	for scale := 10.0; ; scale *= 10 {
		for _, step := range []float64{1, 2, 4, 6} {
			if step*scale > value {
				return step * scale
			}
		}
	}
}
