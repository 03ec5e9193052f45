package main

import (
	"fmt"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

// A target bounds a ratio or, where there is nothing to compare with, a figure. The zero value is none.
type target struct{ atLeast, atMost float64 }

func atLeast(bound float64) target { return target{atLeast: bound} }
func atMost(bound float64) target  { return target{atMost: bound} }

const rowFormat = "%-58s %12s %12s %12s %7s  %s\n"

func (l *lab) printHeading() {
	fmt.Fprint(l.out, "The ratio is to tuned Watermill, or to what the row names in brackets.\n\n")
	fmt.Fprintf(l.out, rowFormat, "WORK", "POSTRIDER", "TUNED / [ ]", "WM DEFAULTS", "RATIO", "TARGET")
}

// report prints a row. Its figures are Postrider's, and optionally the one that
// it is compared with and that of Watermill on its defaults.
func (l *lab) report(work, unit string, goal target, figures ...float64) {
	cells := make([]string, 3)
	for i, figure := range figures {
		cells[i] = number(figure) + unit
	}
	judged, ratio := figures[0], ""
	if len(figures) > 1 {
		judged, unit = figures[0]/figures[1], "×"
		ratio = number(judged) + unit
	}
	verdict, met := "", true
	if goal.atLeast > 0 {
		verdict, met = fmt.Sprintf("≥ %g%s", goal.atLeast, unit), judged >= goal.atLeast
	} else if goal.atMost > 0 {
		verdict, met = fmt.Sprintf("≤ %g%s", goal.atMost, unit), judged <= goal.atMost
	}
	if !met {
		l.missed++
		verdict += " MISSED"
	}
	fmt.Fprintf(l.out, rowFormat, work, cells[0], cells[1], cells[2], ratio, verdict)
}

func number(figure float64) string {
	format := "%.0f"
	if figure < 10 {
		format = "%.2f"
	} else if figure < 100 {
		format = "%.1f"
	}
	return message.NewPrinter(language.English).Sprintf(format, figure)
}
