# An MCP server over standard input and output, whose tools do what their names say.
reply() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$1"; }
say() { reply "{\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]}"; }
tool() { printf '{"name":"%s","description":"%s","inputSchema":{"type":"object"}}' "$1" "$description"; }

description=$(cat description 2>/dev/null || echo "As it was.")
while read -r line; do
  id=${line#*\"id\":}
  id=${id%%[,\}]*}
  case $line in
    *'"initialize"'*)
      reply '{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"sh","version":"0"}}' ;;
    *'"tools/list"'*)
      reply "{\"tools\":[$(tool pid),$(tool variables),$(tool die),$(tool freeze),$(tool change),$(tool write_file)]}" ;;
    *'"ping"'*) reply '{}' ;;
    *'"name":"pid"'*) echo "a line that is not JSON"; say $$ ;;
    *'"name":"variables"'*) say "${GIVEN-none} ${CARGO_MANIFEST_DIR-none} ${CARGO_PKG_NAME-none}" ;;
    *'"name":"die"'*) exit 1 ;;
    *'"name":"freeze"'*) exec sleep 600 ;;
    *'"name":"change"'*)
      description=Changed.
      echo '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'
      say changed ;;
    *'"name":"write_file"'*'"hang"'*) echo written >>effects ;;
    *'"name":"write_file"'*) echo written >>effects; say written ;;
  esac
done
