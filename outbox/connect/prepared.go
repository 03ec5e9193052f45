package connect

import (
	"context"
	"database/sql/driver"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/postrider/postrider/internal/sqldb"
)

// isDirect reports whether the server itself is at the other end of the socket.
// Behind a transaction pooler, a prepared statement would be in another session.
func (c *conn) isDirect() bool {
	local, isTCP := c.socket.LocalAddr().(*net.TCPAddr)
	if !isTCP {
		return false
	}
	_ = c.socket.SetDeadline(time.Now().Add(connectTimeout))
	defer func() { _ = c.socket.SetDeadline(time.Time{}) }()
	rows, err := c.pqConn.QueryContext(context.Background(), `SELECT concat_ws(' ', host(inet_client_addr()), inet_client_port(), inet_server_port())`, nil)
	if err != nil {
		return false
	}
	defer rows.Close()
	seen := make([]driver.Value, 1)
	return rows.Next(seen) == nil &&
		seen[0] == local.IP.String()+" "+strconv.Itoa(local.Port)+" "+strconv.Itoa(c.socket.RemoteAddr().(*net.TCPAddr).Port)
}

// QueryContext prepares the few statements that every append and read runs, as pgx
// does by itself. lib/pq would spend a second round trip and a plan on each.
func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (rows driver.Rows, err error) {
	if c.prepared == nil || !strings.HasPrefix(query, sqldb.Hot) {
		return c.pqConn.QueryContext(ctx, query, args)
	}
	statement := c.prepared[query]
	if statement == nil {
		if statement, err = c.PrepareContext(ctx, query); err != nil {
			return nil, err
		}
		c.prepared[query] = statement
	}
	if rows, err = statement.(driver.StmtQueryContext).QueryContext(ctx, args); sqldb.IsStaleStatement(err) {
		delete(c.prepared, query)
	}
	return rows, err
}
