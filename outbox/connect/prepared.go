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
func (c *conn) QueryContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Rows, error) {
	return runPrepared(ctx, c, query, args, c.pqConn.QueryContext, driver.StmtQueryContext.QueryContext)
}

// ExecContext is QueryContext for a statement that returns no rows.
func (c *conn) ExecContext(ctx context.Context, query string, args []driver.NamedValue) (driver.Result, error) {
	return runPrepared(ctx, c, query, args, c.pqConn.ExecContext, driver.StmtExecContext.ExecContext)
}

func runPrepared[Stmt, Result any](ctx context.Context, c *conn, query string, args []driver.NamedValue,
	unprepared func(context.Context, string, []driver.NamedValue) (Result, error),
	run func(Stmt, context.Context, []driver.NamedValue) (Result, error)) (result Result, err error) {
	if c.prepared == nil || !strings.HasPrefix(query, sqldb.Hot) {
		return unprepared(ctx, query, args)
	}
	statement := c.prepared[query]
	if statement == nil {
		if statement, err = c.PrepareContext(ctx, query); err != nil {
			return result, err
		}
		c.prepared[query] = statement
	}
	if result, err = run(statement.(Stmt), ctx, args); sqldb.IsStaleStatement(err) {
		delete(c.prepared, query)
	}
	return result, err
}
