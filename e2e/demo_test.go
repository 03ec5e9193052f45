package e2e_test

import (
	"net/http"
	"net/http/cookiejar"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/internal/testdb"
)

func TestTheServedDemosFailuresAreFixedFromTheTerminal(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		database := newURL()
		env, store := []string{"POSTRIDER_DB=" + database}, testdb.Open(t, database)
		demo := e2e.Start(t, env, "helpdesk", "demo", "--serve")
		demo.WaitUntil("the planted failures", func() bool {
			return count(t, store, "postrider.held WHERE reason IN ('dead', 'gap') AND lane LIKE 'demo-faults/%'") == 3
		})
		postrider := func(line string) string {
			return e2e.Run(t, env, append([]string{"postrider"}, strings.Fields(line)...)...)
		}
		require.Regexp(t, `demo-faults/ticket/1 .*retry(?s:.*)demo-faults/ticket/2 .*discard(?s:.*)demo-faults/ticket/3 .*skip`, demo.Output())
		jar, _ := cookiejar.New(nil)
		response, err := (&http.Client{Jar: jar}).Get(regexp.MustCompile(`http://127.0.0.1:\S+`).FindString(demo.Output()))
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		require.Equal(t, http.StatusOK, response.StatusCode, "the link to the console")
		require.Contains(t, postrider("held causes"), "assignee")
		require.Contains(t, postrider("gaps list"), "demo-faults/ticket/3")

		postrider("held retry --stream demo-faults/ticket/1")
		postrider("held discard --stream demo-faults/ticket/2 --dead --reason malformed")
		postrider("gaps retry --stream demo-faults/ticket/3")
		demo.WaitUntil("the three tickets, and other traffic", func() bool {
			return count(t, store, "ticket_summaries WHERE tenant = 'demo-faults' AND status = 'resolved'") == 3 &&
				count(t, store, "ticket_summaries WHERE tenant <> 'demo-faults'") > 1
		})
		demo.Stop()
		require.Contains(t, e2e.Run(t, env, "helpdesk", "demo", "--tickets", "4"), "OK: the report matches")
	})
}
