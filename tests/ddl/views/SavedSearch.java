import java.sql.*;

/** Lists a view with its columns, and reads it, as a BI tool would. */
public class SavedSearch {
    public static void main(String[] arguments) throws SQLException {
        try (Connection db = DriverManager.getConnection(arguments[0], "tester", arguments[1])) {
            DatabaseMetaData catalog = db.getMetaData();
            print(catalog.getTables(null, "public", "saved", null), "TABLE_NAME", "TABLE_TYPE");
            print(catalog.getColumns(null, "public", "saved", "%"), "COLUMN_NAME", "TYPE_NAME");
            PreparedStatement query = db.prepareStatement("SELECT * FROM public.saved WHERE id < ?");
            query.setInt(1, 4);
            print(query.executeQuery(), "id", "title");
        }
    }

    static void print(ResultSet rows, String first, String second) throws SQLException {
        while (rows.next()) {
            System.out.println(rows.getString(first) + " " + rows.getString(second));
        }
    }
}
