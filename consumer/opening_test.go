package consumer_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/outbox"
)

// inEveryOrder gives each order of a history a stream of its own. Batch n has
// the nth arrival of every stream.
func inEveryOrder(history func(id string) []outbox.Message) [][]outbox.Message {
	orders := [][]int{{}}
	for n := range history("a") {
		var longer [][]int
		for _, order := range orders {
			for place := range n + 1 {
				longer = append(longer, slices.Insert(slices.Clone(order), place, n))
			}
		}
		orders = longer
	}
	batches := make([][]outbox.Message, len(orders[0]))
	for _, order := range orders {
		messages := history(fmt.Sprint(order))
		for n, i := range order {
			batches[n] = append(batches[n], messages[i])
		}
	}
	return batches
}

func takeCopy(p *page, _ outbox.Message, e copied) error {
	p.Text = e.Text
	return nil
}

func TestAStreamWithNoOpeningWaitsForItsBaseline(t *testing.T) {
	onEach(t, func(f *fixture) {
		table := pagesTable().OpensWith("page.copied")
		c := f.consumer(consumer.Config{}, table.Project(takeCopy), table.Project(func(p *page, m outbox.Message, e typed) error {
			if p.Text == "" {
				f.Errorf("%s was folded onto an empty row", m.ID)
			}
			return addText(p, m, e)
		}))
		history := func(id string) []outbox.Message {
			return []outbox.Message{msg(id, 1, "1"), msg(id, 2, "2"), at(id, 3, copied{"old12"}), msg(id, 4, "4")}
		}
		for _, batch := range append(inEveryOrder(history), history("together")) {
			f.publish(c, batch...)
		}
		require.Equal(f, "old124 25", f.rows(`SELECT text || ' ' || count(*) FROM pages GROUP BY text`))
		f.is("", f.held)
		f.is("", f.gaps)

		f.publish(c, history("a")[:2]...)
		f.drain(c)
		f.is("a1 no_baseline, a2 behind", f.held)
		f.drain(f.consumer(consumer.Config{}, pagesTable().OpensWith("page.typed").Project(addText)))
		require.Equal(f, "12", f.rows(`SELECT text FROM pages WHERE id = 'a'`))
	})
}

func TestASkipOrADiscardDoesNotOpenAStream(t *testing.T) {
	onEach(t, func(f *fixture) {
		table := pagesTable().OpensWith("page.copied")
		c := f.consumer(consumer.Config{}, table.Project(takeCopy), table.Project(addText))
		unreadable := at("a", 1, copied{})
		unreadable.Payload = nil
		f.publish(c, unreadable, msg("a", 2, "2"), msg("b", 2, "2"), msg("b", 3, "3"))
		f.discard("a1")
		f.exec(`UPDATE postrider.gaps SET skip = 'lost', next_try = {now}`)
		f.drain(c)
		f.discard("b2")
		f.drain(c)
		f.is("", f.pages)
		f.is("a2 no_baseline, b3 no_baseline", f.held)

		f.publish(c, at("a", 3, copied{"12"}), at("b", 5, copied{"1234"}), msg("b", 6, "6"))
		f.is("a=12, b=12346", f.pages)
		f.is("", f.held)
	})
}
