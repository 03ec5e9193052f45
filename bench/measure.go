package main

import (
	"context"
	"runtime"
	"slices"
	"time"
)

// rate times work, which returns how much it did, and returns that a second.
func rate(work func() int) float64 {
	runtime.GC()
	began := time.Now()
	return float64(work()) / time.Since(began).Seconds()
}

// sustained repeats a short run for a few seconds, and returns the rate over all the
// repeats. Alone, it would mostly show how cold the contender before it left the caches.
func (l *lab) sustained(measure func() float64) func() float64 {
	return func() float64 {
		var runs, secondsEach float64
		for began := time.Now(); runs == 0 || time.Since(began) < l.duration(3*time.Second); runs++ {
			secondsEach += 1 / measure()
		}
		return runs / secondsEach
	}
}

// medians takes turns among the contenders, so that drift touches them alike.
func (l *lab) medians(contenders ...func() float64) []float64 {
	return l.mediansOf(l.runs, contenders...)
}

func (l *lab) mediansOf(runs int, contenders ...func() float64) []float64 {
	samples := make([][]float64, len(contenders))
	for range runs {
		for i, measure := range contenders {
			l.scoped(func() { samples[i] = append(samples[i], measure()) })
		}
	}
	medians := make([]float64, len(samples))
	for i := range samples {
		medians[i] = quantile(samples[i], 0.5)
	}
	return medians
}

// timed returns the median milliseconds of a call.
func (l *lab) timed(call func(context.Context) error) float64 {
	return l.medians(func() float64 {
		began := time.Now()
		must(call(l.ctx))
		return milliseconds(time.Since(began))
	})[0]
}

func quantile(samples []float64, q float64) float64 {
	return slices.Sorted(slices.Values(samples))[int(q*float64(len(samples)-1)+0.5)]
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
