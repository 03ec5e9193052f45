package admin

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/postrider/postrider/internal/telemetry"
)

// scrapeTimeout is below Prometheus's own, so that a silent database shows as down.
const scrapeTimeout = 5 * time.Second

// Observe reports [Admin.Status] as gauges each time the provider collects, until
// the registration is ended. A lag that is unknown has no series.
func (a *Admin) Observe(provider metric.MeterProvider) (metric.Registration, error) {
	meter := provider.Meter(telemetry.Scope)
	var all []metric.Observable
	var problems []error
	gauge := func(name, unit, description string) metric.Float64Observable {
		g, err := meter.Float64ObservableGauge("postrider."+name, metric.WithUnit(unit), metric.WithDescription(description))
		all, problems = append(all, g), append(problems, err)
		return g
	}
	var (
		up        = gauge("database.up", "", "1 if the database's status could be read.")
		head      = gauge("log.position", "", "The log's highest position.")
		state     = gauge("state", "", "1 for the state that a route or consumer is in, and 0 for the others.")
		lag       = gauge("lag.messages", "{message}", "Committed messages that it has yet to take.")
		lagAge    = gauge("lag", "s", "Age of the oldest message that it has yet to take.")
		heldCount = gauge("held.messages", "{message}", "Messages that it has set aside.")
		heldAge   = gauge("held.age", "s", "How long the oldest of them has been held.")
		deadCount = gauge("dead_letters", "{message}", "Held messages that wait for an operator.")
		gapCount  = gauge("gaps", "{gap}", "Streams in which a consumer is missing versions.")
		oldestGap = gauge("gap.age", "s", "Age of a consumer's oldest gap.")
		oneIf     = map[bool]float64{true: 1}
	)
	if err := errors.Join(problems...); err != nil {
		return nil, err
	}
	return meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(ctx, scrapeTimeout)
		defer cancel()
		status, err := a.Status(ctx)
		if err != nil {
			otel.Handle(err) // returning it would fail the whole scrape
		}
		for _, log := range status.Logs {
			labels := metric.WithAttributes(attribute.String("database", log.Database))
			if o.ObserveFloat64(up, oneIf[log.Error == ""], labels); log.Error == "" {
				o.ObserveFloat64(head, float64(log.Head), labels)
			}
		}
		observe := func(p Progress) metric.ObserveOption {
			labels := metric.WithAttributes(attribute.String("database", p.Database), attribute.String("owner", string(p.Owner)))
			for _, s := range []State{Running, Failing, Paused, Stopped} {
				o.ObserveFloat64(state, oneIf[p.State == s], labels, metric.WithAttributes(attribute.String("state", string(s))))
			}
			if p.Lag != nil {
				o.ObserveFloat64(lag, float64(p.Lag.Messages), labels)
				o.ObserveFloat64(lagAge, p.Lag.Seconds, labels)
			}
			o.ObserveFloat64(heldCount, float64(p.Held), labels)
			o.ObserveFloat64(heldAge, p.HeldSeconds, labels)
			o.ObserveFloat64(deadCount, float64(p.Dead), labels)
			return labels
		}
		for _, r := range status.Routes {
			observe(r.Progress)
		}
		for _, c := range status.Consumers {
			labels := observe(c.Progress)
			o.ObserveFloat64(gapCount, float64(c.Gaps), labels)
			o.ObserveFloat64(oldestGap, c.GapSeconds, labels)
		}
		return nil
	}, all...)
}
