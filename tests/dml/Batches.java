import java.sql.*;

/** Inserts in batches with auto-commit off: one rolled back, one committed. */
public class Batches {
    public static void main(String[] arguments) throws SQLException {
        String sql = "INSERT INTO " + arguments[1] + " (s, n, v) VALUES (?, ?, ?)";
        try (Connection connection = DriverManager.getConnection(arguments[0], "tester", "");
                PreparedStatement insert = connection.prepareStatement(sql, new String[] {"id"})) {
            connection.setAutoCommit(false);
            for (boolean keep : new boolean[] {false, true}) {
                for (int n = 0; n < 300; n++) {
                    insert.setString(1, keep ? "kept" : "lost");
                    insert.setInt(2, n);
                    insert.setObject(3, n % 2 == 0 ? new float[] {n, 1} : "[" + n + ",1]");
                    insert.addBatch();
                }
                int count = java.util.Arrays.stream(insert.executeBatch()).sum();
                ResultSet keys = insert.getGeneratedKeys();
                keys.next();
                System.out.println(count + " " + keys.getLong(1));
                if (keep) connection.commit();
                else connection.rollback();
            }
        }
    }
}
