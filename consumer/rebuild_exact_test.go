package consumer_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
)

func TestRebuildDoesNotUndoAMessageWithNoStreamThatCameMeanwhile(t *testing.T) {
	onEach(t, func(f *fixture) {
		c := f.consumer(consumer.Config{Archive: f.store}, countLetters())
		f.write("a", "x")
		f.deliverLog(c)
		f.exec(`UPDATE letters SET n = 9`)
		_, err := c.Rebuild(f.Context(), consumer.RebuildOptions{})
		require.ErrorIs(f, err, consumer.ErrDifferences)
		f.publish(c, loose("n", "y"))
		_, err = c.Rebuild(f.Context(), consumer.RebuildOptions{Accept: true})
		require.ErrorContains(f, err, "messages with no stream")
		f.is("x=9, y=1", f.letters)
	})
}
