# An MCP server whose one tool answers with the file `answer`, where @ID is the request's id and @PID its own.
reply() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$1"; }

while read -r line; do
  id=${line#*\"id\":}
  id=${id%%[,\}]*}
  case $line in
    *'"initialize"'*) reply '{"protocolVersion":"2025-11-25","capabilities":{"tools":{}}}' ;;
    *'"tools/list"'*) reply '{"tools":[{"name":"repeat","inputSchema":{},"annotations":{"readOnlyHint":true}}]}' ;;
    *'"ping"'*) reply '{}' ;;
    *'"tools/call"'*) LC_ALL=C sed "s/@ID/$id/; s/@PID/$$/" answer ;;
  esac
done
